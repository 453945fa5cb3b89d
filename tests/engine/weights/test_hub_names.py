import pytest

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.hub_names import HubName, choose_files

SPLIT = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
FILES = ["README.md", "mmproj-F16.gguf", "M-F16.gguf", "M-BF16.gguf", "M-UD-Q4_K_M.gguf", "m.q4_k_m.gguf", *SPLIT[::-1]]
NO_MODELS = [
    *(f"{head}-Q8_0.gguf" for head in ("mtp", "eagle3", "dflash", "dspark", "MTP/M", "M-mtp")),
    *("imatrix.gguf", "imatrix_unsloth.gguf", "Long-Model.imatrix.gguf", "M-mmproj-Q8_0.gguf"),
]


@pytest.mark.parametrize(
    ("spelling", "parts"),
    [
        ("o/r", ("o/r", None, None)),
        ("hf.co/o/r:Q4_K_M", ("o/r", "Q4_K_M", None)),
        ("https://huggingface.co/o/r.1", ("o/r.1", None, None)),
        ("o/r@v1.0", ("o/r", None, "v1.0")),
        ("o/r:Q8_0/m.gguf@refs/pr/3", ("o/r", "Q8_0/m.gguf", "refs/pr/3")),
    ],
)
def test_a_name_has_a_repository_a_quantisation_and_a_revision(spelling, parts):
    assert HubName.parse(spelling) == HubName(*parts)


@pytest.mark.parametrize("spelling", ["o/r@", "o/r@v1:Q8_0", "o/r@a/../b", "models/m.gguf", "a/b/c", "r"])
def test_anything_else_is_refused_with_the_spellings(spelling):
    with pytest.raises(ModelError, match=r"does not exist.*@REVISION"):
        HubName.parse(spelling)


@pytest.mark.parametrize(
    ("quantisation", "files", "chosen"),
    [
        ("Q4_K_M", FILES, ["m.q4_k_m.gguf"]),
        ("UD-Q4_K_M", FILES, ["M-UD-Q4_K_M.gguf"]),
        ("f16", FILES, ["M-F16.gguf"]),
        ("Q8_0", FILES, SPLIT),
        ("Q8_0", [*NO_MODELS, "Long-Model-Q8_0.gguf"], ["Long-Model-Q8_0.gguf"]),
        (None, [*NO_MODELS, "Long-Model-Q8_0.gguf"], ["Long-Model-Q8_0.gguf"]),
        ("Q8_0", ["mtp-M-Q8_0.gguf", "Long-MTP-Q8_0.gguf"], ["Long-MTP-Q8_0.gguf"]),
        ("Q8_0", [*SPLIT, "Q8_0/M-Q8_0.gguf"], ["Q8_0/M-Q8_0.gguf"]),
        (None, [*SPLIT, "M-Q8_0.gguf"], ["M-Q8_0.gguf"]),
        ("Q8_0", [*SPLIT, *(f"Q8_0/M-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3))], SPLIT),
        (SPLIT[0], [*SPLIT, "M-Q8_0.gguf"], SPLIT),
        ("Q4_0", ["M-q4_0-qat.gguf", "M-Q4_0_4_4.gguf", "M-Q8_0-qat.gguf"], ["M-q4_0-qat.gguf"]),
        ("Q4_K_M", ["M.Q4_K_M.v2.gguf", "M.Q4_K_S.v2.gguf"], ["M.Q4_K_M.v2.gguf"]),
        ("Q4_K_M", ["M_Q4_K_M_imat.gguf", "M_Q4_K_S_imat.gguf"], ["M_Q4_K_M_imat.gguf"]),
        ("14B", ["M-7B-Q8_0.gguf", "M-14B-Q8_0.gguf"], ["M-14B-Q8_0.gguf"]),
    ],
)
def test_one_copy_of_the_model_is_chosen(quantisation, files, chosen):
    assert choose_files(HubName("o/r", quantisation), files) == chosen


@pytest.mark.parametrize(
    ("quantisation", "files", "message"),
    [
        *((wanted, FILES, "one of BF16, F16, Q4_K_M, Q8_0$") for wanted in (None, "Q4_K", "Q2_K")),
        ("Q8_0", [*NO_MODELS, "M-UD-Q4_K_XL.gguf", "M-IQ2_XXS.gguf"], "no Q8_0 file.*one of IQ2_XXS, Q4_K_XL$"),
        ("F16", ["M-F16-Q4_0.gguf"], "no F16 file"),
        ("Q8_0", ["M-7B-Q8_0.gguf", "M-14B-Q8_0.gguf"], "one of M-14B-Q8_0, M-7B-Q8_0$"),
        (None, ["M-7B-Q8_0.gguf", "M-14B-Q8_0.gguf"], "one of M-14B-Q8_0, M-7B-Q8_0$"),
        ("Q8_0", ["base/M-Q8_0.gguf", "chat/M-Q8_0.gguf"], "one of base/M-Q8_0, chat/M-Q8_0$"),
        ("Q8_0", SPLIT[:1], "no GGUF file of a whole model"),
        ("Q8_0", ["config.json", "model.safetensors"], "leave out :Q8_0"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(quantisation, files, message):
    with pytest.raises(ModelError, match=message):
        choose_files(HubName("o/r", quantisation), files)
