"""The `Model` protocol, the registry of model kinds, and the scripted model."""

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
