fn main() -> std::process::ExitCode {
    kubectl_node_health::main()
}
