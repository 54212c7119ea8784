"""The `Model` protocol, the registry of model kinds, and the scripted model.

To add a provider whose service speaks a known wire format (Chat Completions, Messages or
Responses), add a preset to `PRESETS` in `_presets.py`. For a new format, also add a file in
`_wires`, and list its `WIRE` in `_wires/_model.py`. From outside addenda, use `register_model`.
"""

from addenda.context._data._images import Image
from addenda.context._messages import Call, Message, Opaque, Prompt, Reply, Route, System, Usage
from addenda.models._protocol import Fragment, Model, ModelSettings, Prices
from addenda.models._registry import create_model, register_model
from addenda.models._script import ScriptedModel

__all__ = [
    "Call",
    "Fragment",
    "Image",
    "Message",
    "Model",
    "ModelSettings",
    "Opaque",
    "Prices",
    "Prompt",
    "Reply",
    "Route",
    "ScriptedModel",
    "System",
    "Usage",
    "create_model",
    "register_model",
]
