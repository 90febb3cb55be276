"""On PYTHONPATH, this gives every worker an NPU, and keeps the emulated GPU to the kernels that it can run.

The NPU is GenAI's real NPU pipeline, which is told to compute on the CPU.
"""

import sys

SETTINGS = {
    "NPU": {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"},
    "GPU": {"GPU_ENABLE_SDPA_OPTIMIZATION": False},
}

if "ovbench.worker.child" in sys.orig_argv:
    import openvino
    import openvino_genai

    class Core(openvino.Core):
        @property
        def available_devices(self):
            return [*super().available_devices, "NPU"]

        def compile_model(self, model, device, config=None):
            return super().compile_model(model, device, SETTINGS.get(device, {}) | (config or {}))

    def emulated(real):
        def pipeline(*arguments, **properties):
            device = arguments[-1]
            if device == "GPU" and properties.get("ATTENTION_BACKEND") != "SDPA":
                # It compiles for a minute, and then crashes inside the plugin.
                raise RuntimeError("the emulated GPU cannot run PagedAttention")
            return real(*arguments, **SETTINGS.get(device, {}), **properties)

        return pipeline

    openvino.Core = Core
    for name in ("LLMPipeline", "VLMPipeline", "ContinuousBatchingPipeline"):
        setattr(openvino_genai, name, emulated(getattr(openvino_genai, name)))

    class Embedding(openvino_genai.TextEmbeddingPipeline):
        def __init__(self, path, device, config, **properties):
            super().__init__(path, device, config, **SETTINGS.get(device, {}), **properties)

    openvino_genai.TextEmbeddingPipeline = Embedding
