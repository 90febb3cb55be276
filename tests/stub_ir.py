"""An IR folder that passes for a model. It lends the scripted backend an identity, and cannot be loaded."""

import json

_MODEL = """\
<net name="stub" version="11">
  <layers>
    <layer id="0" name="input_ids" type="Parameter"/>
    <layer id="1" name="weight" type="Const">
      <data element_type="u8" shape="64,64" offset="0" size="4096"/>
    </layer>
    <layer id="2" name="keys" type="ReadValue"><data variable_id="keys" variable_shape="?,8,?,16"/></layer>
    <layer id="3" name="attention" type="ScaledDotProductAttention">
      <output><port id="0" names="logits"/></output>
    </layer>
    <layer id="4" name="result" type="Result">
      <input><port id="0"><dim>-1</dim><dim>-1</dim><dim>49152</dim></port></input>
    </layer>
  </layers>
  <edges><edge from-layer="3" from-port="0" to-layer="4" to-port="0"/></edges>
</net>
"""
_TOKENIZER = (
    '<net name="stub" version="11"><layers><layer id="0" name="text" type="Parameter"/></layers></net>'
)


def stub_ir(folder):
    config = {"model_type": "llama", "max_position_embeddings": 2048, "vocab_size": 49152, "eos_token_id": 2}
    folder.mkdir(parents=True)
    for part, xml in (("model", _MODEL), ("tokenizer", _TOKENIZER), ("detokenizer", _TOKENIZER)):
        (folder / f"openvino_{part}.xml").write_text(xml, encoding="utf-8")
        (folder / f"openvino_{part}.bin").write_bytes(bytes(2**21 if part == "model" else 0))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}', encoding="utf-8")
    return folder
