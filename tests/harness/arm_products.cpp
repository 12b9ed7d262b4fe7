// Prints the relative errors of the integer products that an Arm processor runs.
#include <cstdio>

#include "cpu/trial.h"

using namespace imkern::cpu;

int main() {
  for (const auto [rows, terms, outputs] : {std::array{1, 3, 40}, {17, 70, 78}, {7, 3100, 20}})
    std::printf("%g %g %g\n", trial_error<VectorTile<ArmDot>>(rows, terms, outputs),
                trial_error<VectorTile<PortableDot<SignedBytes>>>(rows, terms, outputs),
                trial_error<VectorTile<PortableDot<Shorts>>>(rows, terms, outputs));
}
