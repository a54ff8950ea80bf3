"""Our definition of RocketMQ's protocol is a part of the official one, as far as the wire can tell."""

from importlib import resources
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from rocketmq.grpc_protocol import service_pb2

SERVICE = "apache.rocketmq.v2.MessagingService"


def compare(ours, theirs):
    """Returns how many fields and values it has compared."""
    count = 0
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        # On the wire, an enum is an int32.
        is_open_enum = (field.type, other.type) == (field.TYPE_INT32, field.TYPE_ENUM)
        assert field.type == other.type or is_open_enum, field.full_name
        assert (field.number, field.is_repeated) == (other.number, other.is_repeated), field.full_name
        count += 1
        if field.message_type:
            count += compare(field.message_type, other.message_type)
        for value in field.enum_type.values if field.enum_type else []:
            assert other.enum_type.values_by_name[value.name].number == value.number, value.name
            count += 1
    return count


def test_each_call_field_and_value_is_the_official_one(tmp_path):
    ours = Path(__file__).parents[2] / "node/crates/frontend/proto"
    folders = [ours, resources.files("grpc_tools") / "_proto"]
    flags = [f"-I{folder}" for folder in folders] + ["--include_imports", f"-o{tmp_path}/set"]
    assert protoc.main(["protoc", *flags, "rocketmq.proto"]) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file:
        pool.Add(file)

    methods = pool.FindServiceByName(SERVICE).methods
    assert len(methods) == 12
    for ours in methods:
        theirs = service_pb2.DESCRIPTOR.pool.FindServiceByName(SERVICE).methods_by_name[ours.name]
        assert ours.client_streaming == theirs.client_streaming
        assert ours.server_streaming == theirs.server_streaming
        assert compare(ours.input_type, theirs.input_type) and compare(ours.output_type, theirs.output_type)
