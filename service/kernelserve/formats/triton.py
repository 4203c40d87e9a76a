"""Triton's config.pbtxt, of which only the fields that choose a model's files are read."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from kernelserve.errors import StartupError

_SCHEMA = """
name: "model_config.proto"
message_type {
  name: "Config"
  field { number: 1 name: "default_model_filename" type: TYPE_STRING }
  field { number: 2 name: "version_policy" type_name: "Policy" }
}
message_type {
  name: "Policy"
  oneof_decl { name: "choice" }
  field { number: 1 name: "latest" type_name: "Latest" oneof_index: 0 }
  field { number: 2 name: "all" type_name: "Ignored" oneof_index: 0 }
  field { number: 3 name: "specific" type_name: "Specific" oneof_index: 0 }
}
message_type { name: "Latest" field { number: 1 name: "num_versions" type: TYPE_UINT32 } }
message_type {
  name: "Specific"
  field { number: 1 name: "versions" type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type { name: "Ignored" }
"""
# protobuf skips any unknown field but a list of messages with no colon, as in `input [{...}]`. So
# Triton's lists of messages are declared, and so are the messages that hold them.
_IGNORED = """
agents batch_input batch_output cc_model_filenames control control_input cpu_execution_accelerator
cuda dynamic_batching ensemble_scheduling execution_accelerators gpu_execution_accelerator
graph_lower_bound graph_spec initial_state input input_map inputs instance_group metric_control
metric_tags model_metrics model_repository_agents model_warmup optimization output output_map
parameters priority_queue_policy rate_limiter resources secondary_devices sequence_batching state
step
"""


def read_config(path: Path, versions: list[int]) -> tuple[list[int], str, bool]:
    """Those of `versions` that the policy allows, the name of their ONNX file if it is given, and
    whether there is a policy. Both lists are highest first. Raises StartupError or OSError."""
    if not path.is_file():
        raise StartupError(f"{path} is not a file")
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = text_format.Parse(text, _config_class()(), allow_unknown_field=True)
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} must be saved as UTF-8: {error}") from None
    except (text_format.ParseError, RecursionError) as error:
        raise StartupError(f"{path} is not in protobuf's text format: {error!s:.300}") from None

    name, policy, allowed = config.default_model_filename, config.version_policy, versions
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise StartupError(f"{path}: default_model_filename must be inside a version's folder")
    match policy.WhichOneof("choice"):
        case "latest":
            allowed = versions[: policy.latest.num_versions]
        case "specific":
            allowed = sorted(set(versions).intersection(policy.specific.versions), reverse=True)
        case None if config.HasField("version_policy"):
            raise StartupError(f"{path}: version_policy must have latest, all or specific")
    if not allowed:
        shown = text_format.MessageToString(policy, as_one_line=True)
        raise StartupError(
            f"{path}: the version_policy `{shown}` allows none of the versions {versions}"
        )
    return allowed, name, config.HasField("version_policy")


@cache
def _config_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    config, *_, ignored = schema.message_type
    for message in config, ignored:
        for number, name in enumerate(_IGNORED.split(), len(message.field) + 1):
            message.field.add(name=name, number=number, type_name="Ignored", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
