//! Generates the gRPC clients from the shared `.proto` files, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = "../proto/graft_proto";
    let files = ["shard.proto", "store.proto"];
    for file in files {
        println!("cargo:rerun-if-changed={folder}/{file}");
    }
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .compile_fds(protox::compile(files, [folder])?)?;
    Ok(())
}
