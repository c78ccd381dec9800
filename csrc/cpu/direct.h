#pragma once

#include "core/engine.h"

namespace convtune {

// Runs any problem with no scratch.
std::shared_ptr<const Kernel> make_direct(const Problem& problem);

}  // namespace convtune
