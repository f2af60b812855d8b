#include "backend/device/generator.h"

#include <ATen/EmptyTensor.h>

#include <cstring>

#include "backend/device/context.h"

namespace torch_pjrt::backend {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "the random state of a \"tpu\" generator has ",
                sizeof state_, " bytes, got ", state.numel());
    std::memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  // Users store this in checkpoints, so its bytes must keep their meaning.
  struct State {
    uint64_t seed;
    uint64_t offset;
  } state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(checked_index(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& defaults = *[] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < device_count(); ++i)
      all->emplace_back(new_generator(i)).seed();
    return all;
  }();
  return defaults[checked_index(device)];
}

graph::RandomKey next_key(at::Generator generator, uint64_t offsets) {
  const std::scoped_lock lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + offsets);
  return {generator.current_seed(), offset};
}

}  // namespace torch_pjrt::backend
