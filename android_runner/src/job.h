#pragma once

#include <string>
#include <vector>

#include "tensor.h"

namespace runner {

struct MethodCall {
  std::string method;
  std::vector<Tensor> inputs;
  bool probe = false;  // It is timed, but it counts in no total and its outputs are dropped.
};

// What the host asks for. deploykit/devices/runner/protocol.py is the other side.
struct Job {
  std::string model_path;
  std::vector<MethodCall> calls;  // There is at least one.
  // If set, an iteration makes all the calls, from the initial state. Otherwise it makes only the
  // last one, and the others run once before the first iteration.
  bool replay = false;
  std::vector<std::string> shared_methods;  // These are all loaded into the same memory arenas.
  int threads = 1;
  std::vector<int> cores;  // To pin to; empty for all.
  int warmup = 0;
  int64_t warmup_limit_ns = 0;  // If positive, warm-up goes on until times settle, or this long.
  int iterations = 1;
  int64_t time_limit_ns = 0;  // Ends the timed loop early; 0 for no limit.
  int64_t period_ns = 0;      // Between the starts of paced calls; 0 for back to back.
  int bursts = 1;             // How often the timed loop runs.
  int64_t rest_ns = 0;        // The runner does nothing for this long before and after each burst.
  int64_t spacing_ns = 0;     // At most one call is recorded for each such span of a burst.
  bool android_spin = false;  // Whether idle threads should spin for as long as in an Android app.
  int calibration_core = -1;  // Where to time the calibration loop; -1 for nowhere.
  int64_t usual_calibration_ns = 0;  // If it is 0, the loop also runs before the model is loaded.
  int64_t sample_period_ns = 0;
  std::vector<std::string> sensors;  // Files that each hold one integer.
  bool profile = false;
  bool etdump = false;
  bool first_call_only = false;  // The first inference is then also the only iteration.
  unsigned lifetime_s = 0;       // After which the runner ends itself, in case the host is gone.

  // The methods to load, each once.
  std::vector<std::string> methods() const;
};

std::vector<uint8_t> read_file(const std::string& path, size_t spare_capacity = 0);
Job read_job(const std::string& path);

}  // namespace runner
