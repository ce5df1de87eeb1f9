"""Everything that a user's program may name, each as one line of text."""

import inspect
import json
from contextlib import chdir
from dataclasses import fields, is_dataclass
from pathlib import Path

import click
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import ckv as python_api
import collectivekv
from ckv.main import cli
from collectivekv import Event
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from releases.making import CLICK, NEXT_ITEM, STUDY
from service_harness import ADMIN, Server, ckv, program
from valkey_harness import Valkey

CHART = Path(__file__).parents[2] / "deploy/helm/collectivekv"
_BENCH = "--shape default --items 1000 --batch 4 --users 8 --window 40 --seconds 0.2 --device cpu"
_OFFLINE = (
    f"train events.csv {NEXT_ITEM} --epochs 1 --out trained",
    f"train clicks.csv {CLICK} --out clicks",
    "compress bundles/full events.csv --epochs 0 --min-quality 0.01 --out compressed",
    "inspect bundles/sasrec",
    "evaluate bundles/sasrec events.csv --incumbent bundles/full",
    "evaluate bundles/click-twin clicks.csv --incumbent bundles/click-full",
    "top-k bundles/sasrec events.csv --out top.parquet",
    "explain bundles/sasrec events.csv --user user-0 --item trend-01",
    "onboarding bundles/sasrec events.csv --k 2 --simulate",
    "export bundles/sasrec --format vllm --out exported",
    "quality . --out quality --list",
    "ingest events.csv --store copy",
    "catalogue load items.csv --store copy",
    "store export --store copy --out copy.csv",
    "store backup --store copy --out copy.db",
    "store restore copy.db --store second",
    "model fetch --store store --out fetched",
)
_ONLINE = (
    "recommend user-0",
    "catalogue get trend-01",
    "catalogue hide trend-01",
    "catalogue unhide trend-01",
    "model status",
    "model load sasrec",
    "model rollback",
    "user delete-events long long-1",
    "user delete user-1",
    "loadtest --events events.csv --rate 20 --duration 0.5 --users 4",
    "replay bundles/shared events.csv",
)
_SLOW = (
    "demo",
    "audit-deletion bundles/sasrec events.csv --users 20",
    "size bundles/sasrec --users 1000 --history 40 --rate 100 --seconds 0.5 --event-bytes 100",
    "methods bundles/full events.csv --only private-clip --test --threads 1 --out methods",
    *(f"bench {name} {_BENCH}" for name in ("attention", "step", "rank", "memory", "search", "scaling")),
    *(f"bench {name} {_BENCH}" for name in ("serve", "workers", "resume")),
    f"bench capacity {_BENCH} --users 40 --window 600",
)


def protos(folder):
    for module in (recommender_pb2, catalogue_pb2, admin_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            yield f"message {file.package}.{message.name} in {module.__name__}"
            for field in message.field:
                label = "optional" if field.proto3_optional else "repeated" * (field.label == 3)
                kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
                yield f"{message.name}.{field.name} = {field.number}: {label} {kind}".replace("  ", " ")
        for enum in file.enum_type:
            yield from (f"{enum.name}.{value.name} = {value.number}" for value in enum.value)
        for service in file.service:
            for rpc in service.method:
                takes, gives = "stream " * rpc.client_streaming, "stream " * rpc.server_streaming
                name = f"{file.package}.{service.name}/{rpc.name}"
                yield f"rpc {name}({takes}{rpc.input_type}) returns {gives}{rpc.output_type}"


def commands(folder, command=cli, path="ckv"):
    yield path
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        positional = parameter in arguments
        spelled = [f"argument {arguments.index(parameter) + 1}"] if positional else parameter.opts
        for name in (f"{path} {flag}" for flag in (*spelled, *parameter.secondary_opts)):
            yield name
            facts = {
                "is optional": not parameter.required,
                "takes no value": getattr(parameter, "is_flag", False),
                "repeats": parameter.multiple or parameter.nargs == -1,
                f"reads {parameter.envvar}": parameter.envvar,
            } | {f"takes {choice}": True for choice in getattr(parameter.type, "choices", ())}
            yield from (f"{name} {fact}" for fact, holds in facts.items() if holds)
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(folder, command.get_command(None, name), f"{path} {name}")


def client(folder):
    public = {name: getattr(collectivekv, name) for name in collectivekv.__all__}
    public |= {f"ckv.{name}": getattr(python_api, name) for name in python_api.__all__}
    for name, exported in public.items():
        yield from [name] if exported is python_api.Model else _signature(name, exported)
        yield from (f"{name}.{field.name}" for field in fields(exported)) if is_dataclass(exported) else ()
        for member, value in inspect.getmembers(exported):
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                yield from _signature(f"{name}.{member}", value)


def _signature(name, thing):
    yield name
    for place, p in enumerate(inspect.signature(thing).parameters.values() if callable(thing) else ()):
        if p.kind is not p.POSITIONAL_ONLY:
            yield f"{name}({p.name}=)"
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name}(argument {place + 1} is {p.name})"
        if p.default is not p.empty:
            yield f"{name}({p.name} defaults to {p.default!r})"


def helm_values(folder):
    def declared(schema, path=""):
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}{name}"
            yield from declared(inner, f"{path}{name}.")

    yield from _keys(yaml.safe_load((CHART / "values.yaml").read_text()))
    yield from declared(json.loads((CHART / "values.schema.json").read_text()))


def metrics(folder):
    with Server(folder / "bundles/sasrec", folder / "scraped") as server:
        server.client().recommend("ann", events=[Event(item_id="trend-01")])
        page = server.get("/metrics")[1]
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            yield f"{sample.name} is part of a {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name}{{{label}}}" if label == "le" else f"{sample.name}{{{label}={value}}}"


def reports(folder):
    """The JSON keys of the quick commands. Those of `train` include every setting."""
    (folder / "items.csv").write_text("item_id,tags\ntrend-01,a|b\n")
    with chdir(folder):
        yield from _reported(_OFFLINE)
        with Server(folder / "bundles/full", folder / "store", "--admin-token", ADMIN) as server:
            yield from _reported(_ONLINE, "--target", server.target, "--token", ADMIN)
        with Valkey() as valkey:
            yield from _reported(["store migrate --store copy"], "--to", valkey.url)


def slow_reports(folder):
    program("valkey-server")
    with chdir(folder):
        yield from _reported(_SLOW)
        # Deeper keys are a study's findings, which depend on the model.
        yield from (key for key in _reported([f"{STUDY} --out studied"]) if key.count(".") <= 2)


def _reported(lines, *more):
    for line in lines:
        words = line.split()
        command = " ".join(
            words[: 2 if isinstance(cli.get_command(None, words[0]), click.Group) or "bench" in words else 1]
        )
        yield from (f"ckv {command}: {key}" for key in _keys(ckv(*words, *more)))


def _keys(value, path=""):
    if isinstance(value, list):
        yield from (key for inner in value for key in _keys(inner, path))
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield f"{path}{name}"
        yield from _keys(inner, f"{path}{name}.")


KINDS = {
    kind.__name__: kind for kind in (protos, commands, client, helm_values, metrics, reports, slow_reports)
}
