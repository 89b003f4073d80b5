//! The settings that plug the server into a client, and turn off the client's own ways to the host's files.

use serde_json::json;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum McpClient {
    #[value(alias = "claude-code")]
    Claude,
    Codex,
    Cursor,
}

#[derive(serde::Serialize)]
pub struct ConfigFile {
    pub path: &'static str,
    /// Where in the file, if that matters.
    pub place: Option<&'static str>,
    pub content: String,
}

/// The files to add to, and what the user should know.
pub fn client_config(client: McpClient, program: &str, args: &[String]) -> (Vec<ConfigFile>, &'static str) {
    let file = |path, value: serde_json::Value| ConfigFile { path, place: None, content: format!("{value:#}\n") };
    let mut server = json!({ "mcpServers": { "pinfold": { "command": program, "args": args } } });
    match client {
        McpClient::Claude => {
            let denied = [
                "Bash",
                "PowerShell",
                "Monitor",
                "Edit",
                "Write",
                "NotebookEdit",
                "Read",
                "Glob",
                "Grep",
                "WebFetch",
                "WebSearch",
                "EnterWorktree",
                "ExitWorktree",
                "Agent(isolation:worktree)",
            ];
            server["mcpServers"]["pinfold"]["alwaysLoad"] = true.into();
            let settings = json!({ "enabledMcpjsonServers": ["pinfold"], "permissions": { "allow": ["mcp__pinfold"], "deny": denied } });
            (
                vec![file(".mcp.json", server), file(".claude/settings.json", settings)],
                "Claude Code allows these tools only in a folder that it trusts; elsewhere add `--allowedTools mcp__pinfold`. Hooks and other MCP servers still run on the host.",
            )
        }
        McpClient::Codex => {
            let args = toml::Value::from(args.to_vec());
            let content = format!(
                "[features]\nshell_tool = false\nunified_exec = false\nview_image = false\n\n\
                 [mcp_servers.pinfold]\ncommand = {}\nargs = {args}\nrequired = true\nstartup_timeout_sec = 300\n\
                 default_tools_approval_mode = \"approve\"\n\
                 env_vars = [\"PINFOLD_HOME\", \"PINFOLD_CEILING\", \"XDG_STATE_HOME\", \"XDG_RUNTIME_DIR\"]\n",
                toml::Value::from(program)
            );
            let note = "Codex's patch tool can't be turned off; the read-only sandbox makes it fail. Add each secret's variable to env_vars.";
            let part = |place, content| ConfigFile { path: "~/.codex/config.toml", place: Some(place), content };
            let top = "sandbox_mode = \"read-only\"\napproval_policy = \"never\"\n".into();
            (
                vec![part("at the very top, since under a [table] they do nothing", top), part("at the end", content)],
                note,
            )
        }
        McpClient::Cursor => {
            let settings = json!({ "permissions": { "allow": ["Mcp(pinfold:*)"], "deny": ["Shell(*)", "Write(**)", "Read(**)"] } });
            let note = "These permissions bind Cursor's command line. No file turns off the editor's own terminal and edit tools, which go round the sandbox.";
            (vec![file(".cursor/mcp.json", server), file(".cursor/cli.json", settings)], note)
        }
    }
}
