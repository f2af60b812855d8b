// A program with collectives runs whole only if every rank has the same one. Otherwise it is taken
// apart, into each collective alone and the work between them.
#pragma once

#include "graph/program_cache.h"

namespace torch_pjrt::graph {

// Gives the launch its program, and the means to take it apart unless it `is_piece`.
void set_program(runtime::Launch& launch, ProgramText source, ProgramCache& cache, bool is_piece);

}  // namespace torch_pjrt::graph
