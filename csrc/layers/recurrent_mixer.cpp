#include "layers/recurrent_mixer.h"

namespace forerun {

int RecurrentShape::input_width() const {
  return channels() + value_heads * (kind == RecurrentKind::delta_net ? 2 : kind == RecurrentKind::mamba);
}

RecurrentShape::Columns RecurrentShape::columns() const {
  if (kind == RecurrentKind::delta_net) return {2 * value_heads, value_heads, 0, keys(), 2 * keys()};
  return {0, channels(), values() + keys(), values(), 0};
}

bool RecurrentMixer::fits() const {
  auto within = [](int size, int unit, int most = 1024) { return size > 0 && size <= most && size % unit == 0; };
  bool is_mamba = shape.kind == RecurrentKind::mamba, has_keys = shape.kind != RecurrentKind::convolution;
  bool has_heads = has_keys ? within(shape.key_heads, 1) && within(shape.value_heads, shape.key_heads) &&
                                  within(shape.key_dim, kPanel) && within(shape.value_dim, kPanel)
                            : shape.value_heads == 1 && !shape.key_dim && within(shape.value_dim, kPanel, 1 << 20);
  if (!has_heads || !within(shape.taps, 1, kMaxTaps)) return false;
  int heads = has_keys * shape.value_heads;
  return std::ssize(convolution) == shape.taps * shape.channels() &&
         (convolution_bias.empty() || std::ssize(convolution_bias) == shape.channels()) && std::ssize(rates) == heads &&
         std::ssize(step_bias) == heads && std::ssize(skips) == is_mamba * heads &&
         std::ssize(norm) == (is_mamba ? shape.values() : has_keys * shape.value_dim);
}

}  // namespace forerun
