"""The shard's gRPC face. Nothing else in the shard knows gRPC or protobuf."""
