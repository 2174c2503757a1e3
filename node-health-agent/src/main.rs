fn main() -> std::process::ExitCode {
    node_health_agent::cli::main()
}
