"""An agent on OpenAI's Agents SDK (pip install openai-agents): environment.agent=framework.py:solve."""

# mypy: disable-error-code="attr-defined"
import agents

agents.set_tracing_disabled(True)  # or it sends each episode to OpenAI
agents.set_default_openai_api("chat_completions")


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def solve(prompt: str) -> str | None:
    agent = agents.Agent(name="solver", instructions="Give the sum.", tools=[add], model="policy")
    try:
        return (await agents.Runner.run(agent, prompt, max_turns=2)).final_output
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # the model's fault, and not the agent's
        return None
