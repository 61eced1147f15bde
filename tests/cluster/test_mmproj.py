import pytest

from cluster.models.mmproj import choose_projector

GEMMA, LLAMA = "gemma-3-4b-it-Q4_K_M.gguf", "Llama-3.2-1B-Q8_0.gguf"


@pytest.mark.parametrize("in_repo", [False, True])
@pytest.mark.parametrize(
    "names",  # The model, its projector, and other files.
    [
        (GEMMA, "mmproj-model-f16.gguf", "gemma-3-4b-it-f16.gguf", "README.md"),
        (GEMMA, "mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"),
        (GEMMA, "mmproj-gemma-3-4b-it-Q8_0.gguf", LLAMA, "mmproj-gemma-3-12b-it-f16.gguf"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf", "m-UD-IQ2_XXS.gguf"),
        ("a/m.gguf", "a/mmproj-q8_0.gguf", "mmproj-f16.gguf", "b/mmproj-f16.gguf"),
        ("ggml-model-q4_k.gguf", "mmproj-model-f16.gguf"),
        ("moondream2-text-model-f16.gguf", "moondream2-mmproj-f16.gguf", LLAMA),
        ("Qwen2.5-VL.i1-Q4_0.gguf", "Qwen2.5-VL.mmproj-fp16.gguf", "Qwen2.5-VL.mmproj-Q8_0.gguf"),
    ],
)
def test_the_projector_is_found_as_publishers_name_it(names, in_repo):
    assert choose_projector(names[0], names, in_repo=in_repo) == names[1]


@pytest.mark.parametrize(
    "names",
    [
        (LLAMA,),
        (LLAMA, "mmproj-gemma-3-4b-it-f16.gguf"),
        (LLAMA, GEMMA, "mmproj-model-f16.gguf"),
        (LLAMA, "gemma/mmproj-model-f16.gguf"),
    ],
)
def test_a_heap_of_downloads_lends_no_projector_to_another_model(names):
    assert choose_projector(names[0], names, in_repo=False) is None


def test_the_only_model_of_a_repo_takes_a_projector_of_any_name():
    names = GEMMA, "mmproj-google_gemma-f16.gguf"
    assert choose_projector(GEMMA, names, in_repo=True) == names[1]
