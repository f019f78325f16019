#include <nanobind/nanobind.h>

namespace forerun {
void bind_cache(nanobind::module_& module);
void bind_cpu(nanobind::module_& module);
void bind_system(nanobind::module_& module);
void bind_layers(nanobind::module_& module);
void bind_model(nanobind::module_& module);
void bind_head(nanobind::module_& module);
void bind_draft_layers(nanobind::module_& module);
void bind_vocabulary(nanobind::module_& module);
void bind_drafter(nanobind::module_& module);
void bind_graph_taps(nanobind::module_& module);
}  // namespace forerun

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // the engine's thread still holds its model when Python exits
  forerun::bind_cache(module);
  forerun::bind_cpu(module);
  forerun::bind_system(module);
  forerun::bind_layers(module);
  forerun::bind_model(module);
  forerun::bind_head(module);
  forerun::bind_draft_layers(module);
  forerun::bind_vocabulary(module);
  forerun::bind_drafter(module);
  forerun::bind_graph_taps(module);
}
