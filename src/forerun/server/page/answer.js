// One answer on the page: its thought, its text or its coloured tokens, and its speed.
import { button, copy, element } from "./dom.js";
import { GrowingMarkdown } from "./markdown.js";

const SOURCES = {
  recycled: "recycled from the model's earlier predictions",
  copied: "copied from the conversation",
  predicted: "from the request's prediction",
  heads: "from a draft network",
  forced: "forced by a grammar",
  draft_model: "from a draft model",
  model: "not drafted",
};

function coloured(text, source) {
  const span = element("span", "", text);
  span.dataset.source = source;
  span.title = SOURCES[source] ?? source;
  return span;
}

export class Answer {
  node = element("article", "answer");
  tokens = []; // each has a text, a thought and a source; what was held back until the end has no source
  ended = false;
  result = null; // once it has ended by itself
  #drawn = 0;
  #view = "markdown";
  #wantsColour = false;
  #markdown;
  #thought = element("div");
  #fold = element("details", "thought", element("summary", "", "Thought"), this.#thought);
  #body = element("div");
  #legend = element("p", "legend");
  #speed = element("p", "speed", "Waiting…");
  #copy = button("Copy");
  #raw = button("Raw text");
  #actions = element("p", "actions", this.#copy, this.#raw);

  constructor(title) {
    const heading = title ? element("h2", "", title) : "";
    this.node.append(heading, this.#fold, this.#body, this.#legend, this.#speed, this.#actions);
    this.#actions.hidden = true;
    this.#raw.ariaPressed = "false";
    this.#copy.addEventListener("click", () => copy(this.joined("text"), this.#copy));
    this.#raw.addEventListener("click", () => {
      this.#raw.ariaPressed = String(this.#raw.ariaPressed === "false");
      this.draw(this.#wantsColour);
    });
    this.#restart("markdown");
  }

  joined(part, from = 0) {
    return this.tokens
      .slice(from)
      .map((token) => token[part])
      .join("");
  }

  // Shows the tokens that have come since the last time.
  draw(inColour) {
    const view = inColour ? "colour" : this.#raw.ariaPressed === "true" ? "raw" : "markdown";
    this.#wantsColour = this.#raw.hidden = inColour;
    if (view !== this.#view) this.#restart(view);
    if (this.#drawn === this.tokens.length) return;
    const thought = this.joined("thought", this.#drawn);
    if (thought) this.#fold.hidden = false;
    if (inColour) {
      for (const { text, thought, source = "model" } of this.tokens.slice(this.#drawn)) {
        if (thought) this.#thought.append(coloured(thought, source));
        if (text) this.#body.append(coloured(text, source));
      }
    } else {
      if (thought) this.#thought.append(thought);
      (view === "raw" ? this.#body : this.#markdown).append(this.joined("text", this.#drawn));
    }
    if (!this.ended) this.say(this.joined("text") ? "" : "Thinking…");
    this.#drawn = this.tokens.length;
    this.#drawLegend();
  }

  say(text) {
    if (this.#speed.textContent !== text) this.#speed.textContent = text;
  }

  // Without a result, the remark says why it has ended.
  end(result, remark = "") {
    this.ended = true;
    this.result = result;
    this.#actions.hidden = !this.tokens.length;
    this.#drawLegend();
    if (!result) return this.say(remark);
    const {
      predicted_n: count,
      predicted_ms: time,
      predicted_per_second: speed,
      steps,
      prompt_ms: prompt,
    } = result.timings;
    const perStep = steps ? `, ${((count - 1) / steps).toFixed(2)} tokens a step` : "";
    this.say(
      `${count} tokens in ${(time / 1000).toFixed(2)} s: ${speed.toFixed(1)} tokens/s${perStep}. ` +
        `The prompt took ${(prompt / 1000).toFixed(2)} s. ${remark}`.trim(),
    );
  }

  #restart(view) {
    [this.#view, this.#drawn, this.#markdown] = [view, 0, new GrowingMarkdown()];
    this.#fold.hidden = true;
    this.#thought.replaceChildren();
    this.#body.className = view === "markdown" ? "" : "tokens";
    this.#body.replaceChildren(view === "markdown" ? this.#markdown.node : "");
  }

  #drawLegend() {
    this.#legend.hidden = !(this.#view === "colour" && this.ended);
    if (this.#legend.hidden) return;
    const counts = Object.keys(SOURCES).map((name) => [
      name,
      this.tokens.filter((token) => token.source === name).length,
    ]);
    const entries = counts
      .filter(([, count]) => count)
      .map(([name, count]) => coloured(`${count} ${SOURCES[name]}`, name));
    const shown = this.tokens.filter((token) => token.source).length;
    if (this.result?.timings.predicted_n > shown) entries.push(element("span", "", "1 that ends the answer"));
    this.#legend.replaceChildren(...entries.flatMap((entry) => [entry, " "]));
  }
}

// How two answers to one prompt compare. The prompt's time is left out, as the second finds the prompt cached.
export function verdictOn(plain, drafted) {
  const pieces = (answer) => JSON.stringify(answer.tokens.map((token) => [token.thought, token.text]));
  const [slow, fast] = [plain, drafted].map((answer) => answer.result.timings.predicted_ms);
  const equal = pieces(plain) === pieces(drafted);
  const ratio = slow >= fast ? `${(slow / fast).toFixed(2)}× as fast` : `${(fast / slow).toFixed(2)}× as slow`;
  return element(
    "p",
    "verdict",
    element("strong", equal ? "" : "differs", equal ? "The same tokens" : "The tokens differ"),
    !drafted.result.timings.draft_n
      ? ". Nothing was drafted, so there is no speed to compare."
      : `, and ${ratio} with drafting: ${(slow / 1000).toFixed(2)} s against ${(fast / 1000).toFixed(2)} s.`,
    element(
      "small",
      "",
      "Times leave out the prompt. The drafter learns, so a prompt that it has answered before is easier.",
    ),
  );
}
