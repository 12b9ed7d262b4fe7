// Kernels with their arguments, kept to be run again on other numbers of tokens and sequences.
//
// They are recorded on buffers with room for the most of each. Those two numbers differ, so a
// matrix's rows tell which it follows, and a replay only has to lower them.
#pragma once

#include <functional>
#include <vector>

#include "cpu/attention.h"

namespace imkern::cpu {

struct Sizes {
  int64_t tokens, sequences;
};

// Maps each argument of a kernel from the recorded sizes to the present ones.
struct Resize {
  Sizes most, now;

  template <class T>
  Matrix<T> operator()(Matrix<T> m) const {
    m.rows = m.rows == most.tokens ? now.tokens : m.rows == most.sequences ? now.sequences : m.rows;
    return m;
  }
  Sequences operator()(Sequences s) const { return {s.offsets, now.sequences}; }
  Heads operator()(Heads h) const { return h.sequences = (*this)(h.sequences), h; }
  template <class T>
  Normed<T> operator()(Normed<T> n) const {
    return {(*this)(n.unit), n.rstd};
  }
  // Kernels never ask the other kinds of argument for their number of rows.
  template <class Other>
  Other operator()(Other other) const {
    return other;
  }
};

class Recording {
 public:
  // While it is set, this thread's kernels are recorded there, and not run.
  static inline thread_local Recording* current = nullptr;

  explicit Recording(Sizes most) : most(most) {}

  template <class Kernel, class... Views>
  void add(Kernel kernel, Views... views) {
    steps_.push_back(
        [=](Threads threads, const Resize& resize) { kernel(threads, resize(views)...); });
  }

  void replay(int threads, Sizes now) const {
    Team::gather(threads, [&](Team& team) {
      for (const auto& step : steps_) step({threads, &team}, {most, now});
    });
  }

  const Sizes most;

 private:
  std::vector<std::function<void(Threads, const Resize&)>> steps_;
};

}  // namespace imkern::cpu
