#pragma once

#include <span>
#include <string>

#include "cuda/libraries.h"

namespace convtune {

struct SourceFile {
  const char* name;
  const char* text;
};

// The kernels and the headers that they include, embedded by the build.
std::span<const SourceFile> kernel_sources();

// Machine code for `architecture` (90 for sm_90), or PTX if the card is newer than this NVRTC.
std::string compile_kernels(const Nvrtc& nvrtc, int architecture);

}  // namespace convtune
