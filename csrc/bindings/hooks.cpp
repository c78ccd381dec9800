// The core's calls out to Python: the observer, the framework's allocator and the user's.
#include "bindings/bindings.h"
#include "core/choice.h"
#include "core/errors.h"
#include "core/workspaces.h"

namespace convtune {
namespace {

class PythonObserver : public Observer {
 public:
  explicit PythonObserver(py::object observer) : observer_(share(std::move(observer))) {}

  std::optional<Record> recall(Environment environment, const Problem& problem) override {
    const py::gil_scoped_acquire gil;
    return observer_->attr("recall")(*environment, Problem(problem)).cast<std::optional<Record>>();
  }

  std::optional<Record> around_search(Environment environment, const Problem& problem,
                                      const std::string& scope,
                                      const std::function<Snapshot()>& search) override {
    const py::gil_scoped_acquire gil;
    // The core's own exceptions must arrive with their types, which Python would not keep.
    std::exception_ptr failure;
    const py::cpp_function run([&] {
      try {
        const py::gil_scoped_release released;
        return search();
      } catch (const Error&) {
        failure = std::current_exception();
        throw;
      }
    });
    try {
      return observer_->attr("around_search")(*environment, Problem(problem), scope, run)
          .cast<std::optional<Record>>();
    } catch (const py::error_already_set&) {
      if (failure) std::rethrow_exception(failure);
      throw;
    }
  }

  void poll() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  }

  void warn(const std::string& message) override {
    const py::gil_scoped_acquire gil;
    observer_->attr("warn")(message);
  }

  void note_miss(const Problem& problem) override {
    const py::gil_scoped_acquire gil;
    observer_->attr("note_miss")(Problem(problem));
  }

 private:
  SharedObject observer_;
};

class PythonFramework : public Framework {
 public:
  PythonFramework(py::object borrow, py::object empty_cache)
      : borrow_(share(std::move(borrow))), empty_cache_(share(std::move(empty_cache))) {}

  Lease borrow(Index bytes) override {
    const py::gil_scoped_acquire gil;
    try {
      // Not every allocator aligns as engines need.
      auto [owner, address] =
          (*borrow_)(bytes + kBufferAlignment).cast<std::pair<py::object, Index>>();
      return Lease(share(std::move(owner)),
                   reinterpret_cast<char*>(round_up(address, kBufferAlignment)));
    } catch (const py::error_already_set& error) {
      if (is_out_of_memory(error)) return nullptr;
      throw;
    }
  }

  void empty_cache() override {
    const py::gil_scoped_acquire gil;
    (*empty_cache_)();
  }

 private:
  SharedObject borrow_, empty_cache_;
};

// The user's allocator knows nothing of our streams, so the device is idle whenever memory changes
// hands.
class ExternalUpstream : public Upstream {
 public:
  ExternalUpstream(std::shared_ptr<Device> device, py::object allocate, py::object free,
                   py::object empty_cache)
      : device_(std::move(device)),
        allocate_(share(std::move(allocate))),
        free_(share(std::move(free))),
        empty_cache_(share(std::move(empty_cache))) {}

  char* allocate(int64_t bytes) override {
    char* data = nullptr;
    {
      const py::gil_scoped_acquire gil;
      try {
        data = reinterpret_cast<char*>((*allocate_)(bytes).cast<uintptr_t>());
      } catch (const py::error_already_set& error) {
        if (!is_out_of_memory(error)) throw;
      }
    }
    if (reinterpret_cast<uintptr_t>(data) % kBufferAlignment) {
      free(data);
      throw Error("gpu_external_alloc must return addresses that are multiples of 256.");
    }
    if (data) wait();
    return data;
  }

  void free(char* data) noexcept override {
    wait();
    call_unraisable(*free_, "gpu_external_free", reinterpret_cast<uintptr_t>(data));
  }

  void empty_cache() noexcept override {
    call_unraisable(*empty_cache_, "gpu_external_empty_cache");
  }

 private:
  void wait() noexcept {
    try {
      device_->synchronize_all();
    } catch (const Error&) {
      // A failed device runs nothing more, and its next use reports the error.
    }
  }

  template <class... Arguments>
  static void call_unraisable(const py::object& function, const char* name,
                              Arguments... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      if (!function.is_none()) function(arguments...);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(name);
    }
  }

  std::shared_ptr<Device> device_;
  SharedObject allocate_, free_, empty_cache_;
};

}  // namespace

void bind_hooks(py::module_& module) {
  using std::shared_ptr;
  py::class_<Observer, shared_ptr<Observer>>(module, "Observer")
      .def(py::init([](py::object observer) -> shared_ptr<Observer> {
        return std::make_shared<PythonObserver>(observer);
      }));
  py::class_<Framework, shared_ptr<Framework>>(module, "Framework")
      .def(py::init([](py::object borrow, py::object empty_cache) -> shared_ptr<Framework> {
        return std::make_shared<PythonFramework>(borrow, empty_cache);
      }));
  py::class_<ExternalUpstream, Upstream, shared_ptr<ExternalUpstream>>(module, "ExternalUpstream")
      .def(py::init<shared_ptr<Device>, py::object, py::object, py::object>());
}

}  // namespace convtune
