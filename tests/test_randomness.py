import pytest

JOB = """
import torch
from outpace.probe.repeating import randomness

randomness.fix()
with torch.no_grad():
    state = torch.get_rng_state()
    torch.randint(9, (4,))
    assert torch.equal(state, torch.get_rng_state())
    print(torch.fx.experimental.proxy_tensor.make_fx(lambda: torch.randint(9, (4,)))().code)
"""


@pytest.mark.slow
def test_evaluation_draws_aside_but_a_compilers_own_draws_get_no_generator(project):
    project.write("job.py", "import torch.fx.experimental.proxy_tensor" + JOB)
    done = project.run("python", "job.py")
    assert "randint" in done.stdout and "generator" not in done.stdout, done.stderr


@pytest.mark.slow
def test_draws_keep_to_the_default_device(project):
    job = (
        "import torch; from outpace.probe.repeating import randomness; "
        "randomness.fix(); torch.set_default_device('meta')"
    )
    done = project.run(
        "python", "-c", f"{job}; print(torch.randint(9, (4,)).device, torch.randperm(4).device)"
    )
    assert done.stdout == "meta meta\n", done.stderr
