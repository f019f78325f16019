"""An edit, with the old text as a prediction: it changes no token, and saves steps."""

from forerun import LLM

code = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
llm = LLM()
messages = [{"role": "user", "content": f"Rename the function to average:\n\n{code}"}]
plain = llm.generate(messages, max_tokens=60, draft=False)
drafted = llm.generate(messages, max_tokens=60, prediction=code)
print(drafted.text)
print(
    f"Same tokens: {plain.token_ids == drafted.token_ids}, in {drafted.stats.steps} steps against {plain.stats.steps}"
)
