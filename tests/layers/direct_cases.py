"""Small nets for the types that read indices, and for those of ONNX that are several products."""

from layertime.layers.base import Layer
from tests.helpers import inputs, layer


def net(kind, settings, *shapes, tops="y"):
    bottoms = {f"x{index}": shape for index, shape in enumerate(shapes)}
    block = f"{Layer.registry[kind].block} {{ {settings} }}"
    return inputs(**bottoms) + layer(kind, " ".join(bottoms), tops, block)


MAPS, STEPS, STATE = (2, 4, 5, 6), (5, 2, 3), (1, 2, 4)
FILTERS = "num_output: 3 kernel_size: 3"
DIRECT_CASES = {
    "TopK": net("TopK", "k: 2", MAPS, tops="y places"),
    "TopK of one": net("TopK", "k: 1 axis: 1", MAPS, tops="y places"),
    "DynamicGather": net("DynamicGather", "axis: 1", MAPS, (3,)),
    "GatherElements": net("GatherElements", "axis: 3", MAPS, (2, 4, 5, 2)),
    "GatherND": net("GatherND", "axis: 1", MAPS, (2, 7, 2)),
    "ScatterElements": net("ScatterElements", "axis: 3", MAPS, MAPS, MAPS),
    **{
        f"ScatterND {op}": net("ScatterND", f"reduction: {op}", MAPS, (7, 2), (7, 5, 6))
        for op in ("NONE", "ADD", "MUL", "MAX", "MEAN")
    },
    **{
        f"GridSample {mode}": net(
            "GridSample", f"mode: {mode} padding: {padding}", MAPS, (2, 3, 3, 2)
        )
        for mode, padding in {"LINEAR": "ZEROS", "NEAREST": "BORDER", "CUBIC": "REFLECTION"}.items()
    },
    "Einsum": net("Einsum", 'equation: "bqc,bchw->bqhw"', (2, 3, 4), MAPS),
    "Einsum of three": net("Einsum", 'equation: "ii,ijk,l->jl"', (3, 3), (3, 4, 2), (5,)),
    "Attention": net("Attention", "", MAPS, (2, 2, 7, 6), (2, 2, 7, 3)),
    "Attention with everything": net(
        "Attention",
        "heads: 2 softcap: 2 mask: BOOLEAN key_counts: true sees_before: 3 sees_after: 1",
        *[(2, 5, 6)] * 3,
        *[(5, 5), (2,)],
        tops="y scores",
    ),
    "DynamicConvolution": net("DynamicConvolution", FILTERS, MAPS, (3, 4, 3, 3), (3,)),
    "DynamicDeconvolution": net("DynamicDeconvolution", FILTERS, MAPS, (4, 3, 3, 3), (3,)),
    "GRU": net("GRU", "num_output: 4 input: HIDDEN", STEPS, STATE, tops="y h"),
    "SequenceLSTM": net("SequenceLSTM", "num_output: 4 direction: BIDIRECTIONAL", STEPS),
    "SequenceLSTM with everything": net(
        "SequenceLSTM",
        """num_output: 4 input: [LENGTHS, CELL] peepholes: true clip: 2 batch_first: true
        activation: [HARDSIGMOID, ELU, LEAKYRELU]""",
        *[(2, 5, 3), (2,), (2, 1, 4)],
        tops="y h c",
    ),
    "SequenceRNN": net("SequenceRNN", "num_output: 4", STEPS),
}
