// Flex attention: a block mask lists the blocks to visit, and the user's functions, traced on one
// block, change the scores. Arrays are [batch, heads, length, features].
#pragma once

#include "graph/subgraphs/control_flow.h"
#include "ops/core/lowering.h"

namespace torch_pjrt::ops {

struct FlexAttention {
  // Positions among the inputs. The mask lists the partly masked blocks and then the full ones, as
  // int32 [batch, heads, rows] counts and [batch, heads, rows, most] columns, in which a batch or
  // heads of 1 broadcasts. The last four are for the backward pass.
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kCounts,
    kColumns,
    kFullCounts,
    kFullColumns,
    kGrad,
    kOut,
    kLogSumExp,
    kGradLogSumExp,
  };

  // What the first body takes: a block of scores, int32 positions along each of its dimensions,
  // and whether the block is full. It gives the changed scores. The second body takes their
  // gradient too, and gives that of the scores and then those of the tensors that it reads.
  std::vector<Type> body_arguments() const;
  // Gives the output, and each row's logsumexp and largest score. Or it gives the gradients of the
  // queries, keys and values, and then the sums of `read_gradients`.
  graph::ControlFlow::Loop loop() const;

  std::vector<Type> inputs;
  int64_t query_block;  // The mask's.
  int64_t key_block;
  double scale;
  Precision precision;
  std::vector<Type> read_gradients = {};
};

}  // namespace torch_pjrt::ops
