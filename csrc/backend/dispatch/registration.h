#pragma once

#include <ATen/core/operator_name.h>
#include <c10/core/DispatchKey.h>

#include "ops/core/external.h"

namespace torch_pjrt::backend {

// Call once, after static initialisation has filled the tables of lowerings.
void register_lowerings();
// The same for the ops that another library has just defined.
void register_lowerings_in(const std::string& space);
// Registers the device's kernel for an op that is already defined, named as "library::op".
void register_kernel(const std::string& name, ops::Provider provider);
void register_lowering(const c10::OperatorName& name, ops::Lowering lowering);
// For an ATen op whose kernel for another backend only calls other ops, and reads no memory itself.
void borrow_kernel(const std::string& name, c10::DispatchKey from, c10::DispatchKey to);

}  // namespace torch_pjrt::backend
