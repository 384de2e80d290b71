// Runs programs on the real runtime as an app does: in one process, with all of them kept loaded.
// The first argument is "on" or "off", for XNNPACK's weights cache. Each further one is a program.
// Every method gets the same float input in each run, and prints a line with its outputs.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <cmath>
#include <cstdio>
#include <deque>
#include <set>

namespace et = executorch::runtime;
using executorch::extension::Module;

int main(int count, char** arguments) {
  et::runtime_init();
  et::BackendOptions<1> options;
  options.set_option("weight_cache_enabled", std::string(arguments[1]) == "on");
  if (et::set_option("XnnpackBackend", options.view()) != et::Error::Ok) return 1;
  std::deque<Module> modules;
  for (int index = 2; index < count; ++index) {
    Module& module = modules.emplace_back(arguments[index], Module::LoadMode::File);
    const auto names = module.method_names().get();
    for (const std::string& name : std::set<std::string>(names.begin(), names.end())) {
      const auto meta = module.method_meta(name).get().input_tensor_meta(0).get();
      std::vector<float> values(meta.nbytes() / sizeof(float));
      for (size_t at = 0; at < values.size(); ++at) values[at] = std::sin(at * at);
      const auto input = executorch::extension::from_blob(
          values.data(), {meta.sizes().begin(), meta.sizes().end()});
      const auto outputs = module.execute(name, input);
      for (const et::EValue& output : outputs.get()) {
        const auto tensor = output.toTensor();
        for (ssize_t at = 0; at < tensor.numel(); ++at) {
          std::printf("%.9g ", tensor.const_data_ptr<float>()[at]);
        }
      }
      std::puts("");
    }
  }
}
