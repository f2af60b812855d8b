#include "graph/fragment.h"

#include "base/key.h"

namespace torch_pjrt::graph {

void Fragment::identify() {
  // Equal texts can differ in which parameters are operands, and which results are checks.
  id = KeyHash()({hash_bytes(text), hash_bytes(target_text), checks.size(), inputs.size(),
                  shared_operands.size()});
}

}  // namespace torch_pjrt::graph
