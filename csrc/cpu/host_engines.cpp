#include "cpu/host_engines.h"

namespace convtune {
namespace {

class Direct : public Kernel {
 public:
  Direct(Engine engine, const Problem& problem) : Kernel(std::move(engine)), problem_(problem) {}

  void run(const Pointers& pointers, char*, Stream) const override {
    const Convolution c = problem_.bind(pointers);
    const View& out = result_of(c);
    for (Index i = 0; i < problem_.tensors[problem_.result()].elements(); ++i) {
      Index at[kAxes], rest = i;
      for (int axis = kAxes - 1; axis >= 0; rest /= out.sizes[axis--])
        at[axis] = rest % out.sizes[axis];
      const Index offset = offset_of(out, at);
      double total = direct_sum(c, at, {0, 1, 0, 1}).total;
      if (problem_.accumulate)
        total += decode<double>(load_bits(out.data, out.dtype, offset), out.dtype);
      store_bits(out.data, out.dtype, offset, encode(total, out.dtype));
    }
  }

 private:
  Problem problem_;
};

}  // namespace

std::vector<Engine> HostEngines::list(const Problem& problem) {
  Engine direct{"direct"};
  direct.rank = 100;
  direct.fallback = true;
  direct.last_resort = problem.multiplications() > 2000;
  return {direct};
}

std::shared_ptr<const Kernel> HostEngines::build(const Problem& problem, const std::string& id) {
  if (id != "direct") return nullptr;
  return std::make_shared<Direct>(list(problem)[0], problem);
}

}  // namespace convtune
