from statistics import NormalDist

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, WatermarkDetector, WatermarkingConfig

from cluster.errors import RequestError
from cluster.watermark import detect, green_list


@pytest.mark.parametrize("size", [2, 7, 1000, 49152, 151_937])
@pytest.mark.parametrize("previous", [0, 1, 277, 278, 151_000])  # From 278, seeds pass 32 bits.
def test_the_green_list_is_half_of_the_permutation_that_torch_draws(size, previous):
    generator = torch.Generator().manual_seed(15485863 * previous)
    expected = torch.randperm(size, generator=generator)[: size // 2]
    assert np.flatnonzero(green_list(previous, size)).tolist() == sorted(expected.tolist())


def test_the_detector_agrees_with_that_of_transformers():
    ids = np.random.default_rng(0).integers(3, 30, 400).tolist()
    settings = WatermarkingConfig(greenlist_ratio=0.5)
    peer = WatermarkDetector(LlamaConfig(vocab_size=1000), "cpu", settings, True)
    expected, found = peer(torch.tensor([ids]), return_dict=True), detect(ids, 1000)
    assert found.scored == expected.num_tokens_scored[0] < 399
    assert found.green == expected.num_green_tokens[0]
    assert found.z_score == pytest.approx(expected.z_score[0])
    assert found.p_value == pytest.approx(1 - NormalDist().cdf(found.z_score))


def test_a_green_pair_that_is_repeated_is_no_watermark():
    token = next(token for token in range(100) if green_list(token, 100)[token])
    found = detect([token] * 500, 100)
    assert (found.scored, found.green, found.watermarked) == (1, 1, False)


@pytest.mark.parametrize(
    ("ids", "words"),
    [([], "two or more"), ([1], "two or more"), ([1, 9], "0 to 8"), ([-1, 1], "8")],
)
def test_ids_that_cannot_be_tested_are_refused(ids, words):
    with pytest.raises(RequestError, match=words):
        detect(ids, 9)
