// The threads of one block, taking turns on the calling thread. One block may run at a time.
#pragma once

#include <functional>

namespace sim {

// Runs `body` once a thread, in order. `*thread` is the number of the one that is running.
void run_block(unsigned threads, unsigned* thread, const std::function<void()>& body);

// Returns when every other thread of the block has called this too, or has ended.
void barrier();

}  // namespace sim
