"""Each call's work, protobuf in and protobuf out, whatever the transport."""
