"""Matrices of every type, as random bytes: any bytes are valid weights once their factors are small."""

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from prefixq_engine.weights.gguf_file import StoredTensor
from prefixq_engine.weights.matrix import Matrix

FACTORS_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ2_0": [64], "MXFP4": [], "IQ1_M": []} | dict.fromkeys(
    ["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)
)


def random_matrix(folder, name, outputs, inputs, seed=0, byte=None):
    path = folder / f"{name}-{outputs}-{inputs}-{seed}"
    random_rows(name, outputs, inputs, seed, byte).tofile(path)
    return Matrix.of(StoredTensor(name, path, 0, Type[name], (outputs, inputs)))


def random_rows(name, outputs, inputs, seed=0, byte=None):
    kind, random = Type[name], np.random.default_rng(seed)
    weights, size = GGML_QUANT_SIZES[kind]
    if weights == 1:
        raw = quants.quantize(random.standard_normal((outputs, inputs), np.float32) / inputs**0.5, kind)
    else:
        raw = random.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
        raw[:] = raw if byte is None else byte
        for at in FACTORS_AT.get(name, [0]):
            raw[:, at : at + 2] = random.uniform(-1e-3, 1e-3, (len(raw), 1)).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            raw[:, 0] = random.integers(118, 123, len(raw))
        if name == "IQ1_M":  # Its factor lies in the top nibbles of the last four words.
            factors = random.uniform(-1e-3, 1e-3, (len(raw), 1)).astype(np.float16).view(np.uint16)
            raw[:, 49::2] = raw[:, 49::2] & 15 | (factors >> np.arange(0, 16, 4) & 15) << 4
    return raw.reshape(outputs, -1)
