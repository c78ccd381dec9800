#include "cpu/host_engines.h"

#include "core/errors.h"
#include "cpu/direct.h"
#include "cpu/winograd.h"

namespace convtune {

// Building one of these engines is only a little arithmetic.
std::vector<Engine> HostEngines::list(const Problem& problem) {
  std::vector<Engine> engines;
  const auto winograd = make_winograd(problem);
  if (winograd && !winograd->engine().last_resort) engines.push_back(winograd->engine());
  engines.push_back(make_direct(problem)->engine());
  return engines;
}

std::shared_ptr<const Kernel> HostEngines::build(const Problem& problem, const std::string& id) {
  if (id == "direct") return make_direct(problem);
  if (id != "winograd") return nullptr;
  if (auto kernel = make_winograd(problem)) return kernel;
  throw EngineError("winograd needs a 2-D 3x3 float32 convolution with stride and dilation 1");
}

}  // namespace convtune
