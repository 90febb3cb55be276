"""Find out whether a graph keeps its tokens' positions under PagedAttention.

That backend runs a step's tokens as a batch of sequences of length one, and gives their positions in
`position_ids`. A graph that counts positions from the length of its input then puts a whole prompt at one
position, without any error. OpenVINO's conversion for that backend mends some such graphs, so the conversion
is tried, in a child process, and its result is looked at.
"""

import functools
import sys
import tempfile
from pathlib import Path

from ovbench.host.children import exit_with_parent, run_child
from ovbench.models.ir import Ir

_POSITIONS = "position_ids"


def loses_positions(xml: Path, model: Ir) -> bool:
    """Tell whether PagedAttention would lose the positions in the graph `model`, which was read from `xml`.

    Only a graph with rotary embeddings, which show as a Cos layer, and that does not already read
    `position_ids` is tried.
    """
    if "Cos" not in model.layer_types or _POSITIONS in model.used_inputs:
        return False
    return _ask_openvino(xml, xml.stat().st_mtime_ns)


@functools.cache
def _ask_openvino(xml: Path, _modified_ns: int) -> bool:
    """Run this module as a child process, which exits with 0 if the positions are kept.

    If the child fails, they count as lost, since the other attention backend, SDPA, is right either way.
    `_modified_ns` is only there so that the cache notices a changed file.
    """
    with tempfile.TemporaryFile() as log:
        return run_child(__name__, [str(xml)], log) != 0


def _is_silently_wrong(xml: str) -> bool:
    """Convert a graph for PagedAttention, and tell whether nothing in it then reads `position_ids`."""
    import openvino
    from openvino._offline_transformations import paged_attention_transformation

    try:
        model = openvino.Core().read_model(xml)
        paged_attention_transformation(model)
    except RuntimeError:
        # This failure is not silent: loading the model will fail in the same way, and say why.
        return False
    return not model.input(_POSITIONS).get_target_inputs()


if __name__ == "__main__":
    exit_with_parent()
    sys.exit(int(_is_silently_wrong(sys.argv[1])))
