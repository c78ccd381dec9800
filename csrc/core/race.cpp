#include "core/race.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/choice.h"
#include "core/errors.h"

namespace convtune {
namespace {

// To be timed in a further round, a plan must be within this factor of the best.
constexpr double kRoundMargins[] = {1.5, 1.15, 1.15};
// A run this long is measured well enough by two readings.
constexpr double kLongRunSeconds = 5e-3;

}  // namespace

std::shared_ptr<const Runnable> build(Catalog& catalog, const Problem& problem,
                                      const Policy& policy, Index budget, Candidate& candidate) {
  if (!candidate.rejected.empty()) return nullptr;
  try {
    auto runnable = std::make_shared<const Runnable>(catalog, problem, candidate.plan);
    candidate.plan = runnable->plan();
    return policy.objection(problem, candidate.plan, budget).empty() ? runnable : nullptr;
  } catch (const EngineError& error) {
    candidate.rejected = std::string("could not be built: ") + error.what();
    return nullptr;
  }
}

bool race(Catalog& catalog, const Problem& problem, const Policy& policy, Index budget,
          Planner& planner, Trials& trials, Record& record) {
  const auto start = std::chrono::steady_clock::now();
  auto elapsed = [&] {
    const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
    return std::max(wall.count(), trials.spent_seconds());
  };
  auto poll = [&] {
    if (policy.observer) policy.observer->poll();
  };
  auto best_seconds = [&] {
    const std::optional<size_t> best = fastest(record, problem, policy, budget);
    return best ? *record.candidates[*best].seconds : INFINITY;
  };

  // Planning may take half the time, so that the plans found are also tried.
  std::vector<size_t> entrants;
  while (entrants.empty() || elapsed() < policy.max_search_seconds / 2) {
    const std::optional<Plan> plan = planner.next();
    if (!plan) break;
    poll();
    const size_t index = record.add(*plan);
    if (record.candidates[index].seconds || !record.candidates[index].rejected.empty()) continue;
    entrants.push_back(index);
    trials.expect(*plan);
  }

  std::vector<std::pair<size_t, std::shared_ptr<const Runnable>>> rivals;
  auto attempt = [&](Candidate& candidate, auto trial) {
    poll();
    try {
      trial();
    } catch (const EngineError& error) {
      candidate.rejected = std::string("failed to run: ") + error.what();
    }
  };
  for (size_t index : entrants) {
    if (!rivals.empty() && elapsed() >= policy.max_search_seconds) break;
    Candidate& candidate = record.candidates[index];
    const auto runnable = build(catalog, problem, policy, budget, candidate);
    if (!runnable) continue;
    attempt(candidate, [&] {
      // A pinned plan wins however slow it is, so it is not measured against the others.
      const bool pinned = policy.pins(problem, candidate.plan.engines[0]);
      const Trials::Timing timing =
          trials.first_trial(*runnable, pinned ? INFINITY : best_seconds());
      candidate.seconds = timing.seconds;
      candidate.abandoned = timing.abandoned;
      rivals.emplace_back(index, runnable);
    });
  }
  const bool timed = !rivals.empty();

  for (double margin : kRoundMargins) {
    const double best = best_seconds();
    std::erase_if(rivals, [&](const auto& rival) {
      const Candidate& candidate = record.candidates[rival.first];
      return !candidate.rejected.empty() || *candidate.seconds > margin * best;
    });
    if (rivals.size() < 2 || elapsed() >= policy.max_search_seconds) break;
    for (const auto& [index, runnable] : rivals) {
      Candidate& candidate = record.candidates[index];
      attempt(candidate, [&, &runnable = runnable] {
        candidate.seconds =
            std::min(*candidate.seconds, trials.repeat_trial(*runnable, *candidate.seconds));
      });
    }
    if (best > kLongRunSeconds) break;
  }
  if (timed) record.search_seconds = elapsed();
  return timed;
}

}  // namespace convtune
