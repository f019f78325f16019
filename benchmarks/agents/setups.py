"""Each agent: its settings beside those of `forerun connect`, its command, and its own tools for the task.

Telemetry, updates and everything else that would ask another host are turned off.
"""

import json
import sys
from pathlib import Path

MCP = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
COUNT = {"label": "pears", "filter": {"shelf": "B"}}


class Codex:
    name, package = "codex", "@openai/codex"

    def configure(self, home, recipe):
        (folder := home / ".codex").mkdir()
        (folder / "forerun.config.toml").write_text(recipe)
        off = "apps", "plugins", "remote_plugin", "in_app_updates", "daemon_updates", "daemon_auto_start"
        (folder / "config.toml").write_text(
            'check_for_update_on_startup = false\nsandbox_mode = "workspace-write"\n'
            'analytics.enabled = false\nfeedback.enabled = false\notel.metrics_exporter = "none"\n'
            + "".join(f"features.{name} = false\n" for name in off)
            + f"mcp_servers.stock = {{command = {json.dumps(MCP[0])}, args = {json.dumps(MCP[1:])}, required = true}}\n"
        )
        return {}

    def command(self, modules, resumes):
        start = [modules / ".bin/codex", "exec", "--profile", "forerun", "--strict-config", "--skip-git-repo-check"]
        return start + ["resume", "--last"] * resumes

    def calls(self, project):
        patch = "*** Begin Patch\n*** Update File: order.txt\n@@\n-three apples\n+three pears\n*** End Patch"
        return [
            ("exec_command", {"cmd": "cat order.txt"}),
            ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND"}),
            ("mcp__stock__count", COUNT),
            ("view_image", {"path": str(project / "shelf.png")}),
        ]


class Opencode:
    name, package = "opencode", "opencode-ai"

    def configure(self, home, recipe):
        (home / "project/opencode.json").write_text(recipe)
        own = {"autoupdate": False, "share": "disabled", "enabled_providers": ["forerun"]}
        own |= {"mcp": {"stock": {"type": "local", "command": MCP}}}
        # Told that the model sees pictures, it sends them.
        [model] = json.loads(recipe)["provider"]["forerun"]["models"]
        seeing = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
        own |= {"provider": {"forerun": {"models": {model: seeing}}}}
        off = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"
        variables = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
        return variables | {"OPENCODE_CONFIG_CONTENT": json.dumps(own), "npm_config_offline": "true"}

    def command(self, modules, resumes):
        [program] = modules.glob("opencode-linux-*64/bin/opencode")
        return [program, "run", "--pure", *["--continue"] * resumes]

    def calls(self, project):
        order = {"filePath": str(project / "order.txt")}
        return [
            ("read", order),
            ("edit", order | {"oldString": "apples", "newString": "pears"}),
            ("stock_count", COUNT),
            ("read", {"filePath": str(project / "shelf.png")}),
        ]


class Continue:
    name, package = "continue", "@continuedev/cli"

    def configure(self, home, recipe):
        (folder := home / ".continue").mkdir()
        server = {"name": "stock", "command": MCP[0], "args": MCP[1:]}
        (folder / "config.yaml").write_text(f"{recipe}mcpServers: {json.dumps([server])}\n")
        off = dict.fromkeys(["CONTINUE_METRICS_ENABLED", "CONTINUE_CLI_ENABLE_TELEMETRY"], "0")
        return off | {"CONTINUE_CLI_AUTO_UPDATED": "1"}

    def command(self, modules, resumes):
        return [modules / ".bin/cn", "--config", "../.continue/config.yaml", "--auto", *["--resume"] * resumes, "-p"]

    def calls(self, project):
        """Only the MCP tool shows it a picture."""
        order, edit = str(project / "order.txt"), {"old_string": "apples", "new_string": "pears"}
        return [("Read", {"filepath": order}), ("Edit", {"file_path": order} | edit), ("count", COUNT)]


AGENTS = {agent.name: agent for agent in (Codex(), Opencode(), Continue())}
