"""The benchmarks judge the steps' correction, which 16-bit outputs hide."""

import pytest
import torch

from imkern import IMConfig
from imkern.runtime.arrays import DType
from imkern.runtime.engine import program
from imkern.runtime.engine.operations import Kernel
from imkern.runtime.engine.planner import Planner
from imkern.runtime.solvers.descent import Descent
from imkern.tools.bench.agreement import DisagreementError, judge_correction
from imkern.tools.bench.cases import Case, Workload
from imkern.tools.bench.contenders import BenchOptions
from tests.support import BLOCK_FAMILIES, batch_of, tiny_model


@pytest.mark.parametrize("fault", ["no steps", "no attention_vjp"])
@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_a_planted_fault_is_caught_in_bf16(monkeypatch, family, fault):
    model, case = (
        tiny_model(family, dtype=torch.bfloat16),
        Case(Workload(False, 2, 9), batch_of(9, 5)),
    )
    settings = BenchOptions(IMConfig(solver="polyak"), "cpu", True, 0, 0)
    assert 0 < judge_correction(model, settings, case) < 0.05
    if fault == "no steps":
        monkeypatch.setattr(Descent, "steps", lambda self, equation, h: iter([h]))
    else:

        def zeros_on_the_cpu(p, qkv, *rest):  # whose operands are in fp32
            if p.operand != DType.FLOAT32:
                return p.note(Kernel.ATTENTION_VJP, qkv, *rest)
            return p.embed(None, (), y=p.like(qkv))

        monkeypatch.setattr(Planner, "attention_vjp", zeros_on_the_cpu, raising=False)
    monkeypatch.setattr(program, "_plan_of", program._plan_of.__wrapped__)  # and not the right one
    with pytest.raises(DisagreementError, match="the correction of imkern's steps"):
        judge_correction(model, settings, case)
