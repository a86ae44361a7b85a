"""How the probe splits a call into samples, and follows generated text."""

import torch

from outpace.probe.inference.generating import Generations
from outpace.probe.inference.rows import Inputs


def test_a_list_of_images_gives_the_same_samples_in_any_batch():
    images = [torch.rand(3, 8, 8) for _ in range(2)]
    found = [{"boxes": torch.rand(objects, 4)} for objects in (3, 2)]

    def samples(part):
        return Inputs(None, {"images": images[part]}).samples(found[part])

    assert len(samples(slice(2))) == 5
    assert samples(slice(2)) == samples(slice(1)) + samples(slice(1, 2))


def test_a_row_that_a_stop_string_ended_keeps_only_its_own_tokens():
    reported = []
    generations = Generations(
        {"generations": [], "near_tie": 0.01}, lambda generation: reported.append(generation)
    )
    generations.begin(Inputs(None, {"input_ids": torch.tensor([[1], [2]])}), {9}, in_generate=True)
    for tokens in torch.tensor([[3, 4], [5, 6], [7, 8]]):
        generations.choose(5.0 * torch.nn.functional.one_hot(tokens, 10), tokens, False)
    generations.finish_generate(torch.tensor([[1, 3, 0, 0], [2, 4, 6, 8]]), False)
    assert [generation["tokens"] for generation in reported] == [[3], [4, 6, 8]]
