fn main() -> std::process::ExitCode {
    portfire_cli::run(std::env::args_os()).into()
}
