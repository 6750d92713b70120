"""Members whose models are on a real GPU."""

import pytest
import torch

from tests.averaging.members import finish, new_model
from tests.support import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.gpu]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpus_and_a_cpu_learn_from_each_other_and_end_with_the_same_bits(trainee, real_gpu, dtype):
    teacher = trainee(model=new_model().to(real_gpu, dtype))
    before = teacher.loss()
    idlers = [trainee(teacher, model=new_model().to(device, dtype)) for device in (real_gpu, "cpu")]
    for idler in idlers:
        idler.optimizer.param_groups[0]["lr"] = 0.0
        idler.start()
    teacher.start().await_rounds(teacher, *idlers, count=10)
    wait_until(lambda: teacher.sync.step > 400, 60)
    for idler in idlers:
        idler.stop()
        assert idler.loss() < before / 4
    finish(teacher, *idlers)
