// The conversation.
import { Answer, verdictOn } from "./answer.js";
import { modelNames, Refusal, streamAnswer } from "./api.js";
import { askForKey, keep, offerModels, settings, ui } from "./controls.js";
import { element } from "./dom.js";

const NEAR_PIXELS = 60;

let turns = []; // each has a question's text, its answers, its elements, and whether the model still sees it
let running = null; // the AbortController of the turn under way
let unanswered = ""; // a question that has gone back to be mended or sent again

const below = (node) => node.getBoundingClientRect().bottom - ui.scroller.getBoundingClientRect().bottom;
const isAtEndOf = (node) => below(node) < NEAR_PIXELS && below(node) > -ui.scroller.clientHeight;

// Changes the conversation. If the reader is at the end of one element, they are kept at that of the next.
function show(change, followed, next = followed) {
  const follows = isAtEndOf(followed);
  change();
  if (follows) next.scrollIntoView({ block: below(next) > 0 ? "end" : "nearest" });
}

function tell(problem, isFull = false) {
  ui.problem.textContent = problem;
  ui.retry.hidden = Boolean(running) || !(turns.length || unanswered);
  ui.shorten.hidden = !(isFull && remembered().length > (unanswered ? 0 : 1));
}

function report(error) {
  if (error.status === 401) askForKey();
  if (error.code === "context_length_exceeded") {
    const older = remembered().length ? "Let it forget the older half, start a new chat, or shorten" : "Shorten";
    tell(`This is more than the model can read at once. ${older} your message.`, true);
  } else if (error instanceof Refusal) tell(`The server says: ${error.message}`);
  else tell("The server cannot be reached. Once it runs again, retry.");
}

const remembered = () => turns.filter((turn) => !turn.isForgotten);

// Gives a remark if the server has come back without the chosen model.
async function connect() {
  const lost = offerModels(await modelNames(ui.key.value.trim()));
  ui["key-problem"].textContent = "";
  return lost && `The server no longer has ${lost}, so ${ui.model.value} answers.`;
}

function messagesFor(text) {
  const system = ui.system.value.trim() ? [{ role: "system", content: ui.system.value }] : [];
  const earlier = remembered().flatMap(({ text, answers: [first] }) => [
    { role: "user", content: text },
    { role: "assistant", content: first.joined("text"), reasoning_content: first.joined("thought") },
  ]);
  return [...system, ...earlier, { role: "user", content: text }];
}

// Gives whether the context is full.
async function fill(answer, request, signal) {
  const result = await streamAnswer(request, ui.key.value.trim(), signal, (tokens) => {
    for (const token of tokens) answer.tokens.push(token);
    show(() => answer.draw(ui.colour.checked), answer.node);
  });
  const isCut = result.reason === "length";
  const isFull = isCut && result.timings.predicted_n !== request.max_tokens;
  const remark = isFull ? "Cut off at the end of the context." : isCut ? "Cut off at the limit in Settings." : "";
  show(() => answer.end(result, remark), answer.node);
  return isFull;
}

async function answer(turn, messages, signal) {
  const [first, second] = turn.answers;
  const remark = await connect();
  // Both sides of a comparison need the same seed.
  const request = { ...settings(), messages, seed: crypto.getRandomValues(new Uint32Array(1))[0] };
  tell(remark);
  // The drafter learns nothing from an answer with drafting off, so that one comes first.
  const isFull = await fill(first, second ? { ...request, draft: false } : request, signal);
  if (second) {
    show(() => {}, first.node, second.node);
    await fill(second, request, signal);
    show(() => turn.nodes[1].append(verdictOn(first, second)), second.node, turn.nodes[1]);
  }
  const full = isFull ? "The model's context is full. Start a new chat, or let it forget the older half." : "";
  return () => tell(`${remark} ${full}`.trim(), isFull);
}

// A turn that it replaces comes back if there is no answer.
async function ask(text, replaced) {
  const answers = ui.compare.checked ? [new Answer("Drafting off"), new Answer("Drafting on")] : [new Answer()];
  const nodes = answers.map((one) => one.node);
  const reply = nodes.length > 1 ? element("div", "comparison", nodes) : nodes[0];
  const turn = { text, answers, nodes: [element("div", "question", element("p", "", text)), reply] };
  const messages = messagesFor(text);
  const { signal } = setRunning(new AbortController());
  add(turn);
  unanswered = ui.announcement.textContent = "";
  tell("");
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  const conclude = await answer(turn, messages, signal).catch((error) => {
    for (const one of answers) if (!one.ended) one.end(null, signal.aborted ? "Stopped." : "The answer broke off.");
    return () => (signal.aborted ? tell("") : report(error));
  });
  if (!answers[0].tokens.length && turns.includes(turn)) {
    drop(turn);
    if (replaced) add(replaced);
    else ui.prompt.value = [(unanswered = text), ui.prompt.value].filter(Boolean).join("\n");
    keep();
  }
  ui.announcement.textContent = answers[0].joined("text");
  setRunning(null);
  show(conclude, reply);
}

function add(turn) {
  turns.push(turn);
  ui.turns.append(...turn.nodes);
}

function drop(turn) {
  turns = turns.filter((other) => other !== turn);
  for (const node of turn.nodes) node.remove();
}

function setRunning(controller) {
  const hadFocus = [ui.send, ui.stop].includes(document.activeElement);
  running = controller;
  ui.send.hidden = Boolean(controller);
  ui.stop.hidden = !controller;
  if (hadFocus) (controller ? ui.stop : ui.send).focus();
  return controller;
}

function send() {
  const text = ui.prompt.value;
  if (running || !text.trim()) return;
  ui.prompt.value = "";
  keep();
  ask(text);
}

function retry(forgets) {
  const last = unanswered ? null : turns.at(-1);
  if (running || !(last || unanswered)) return;
  if (last) drop(last);
  for (const turn of forgets ? remembered().slice(0, Math.ceil(remembered().length / 2)) : []) {
    turn.isForgotten = true;
    for (const node of turn.nodes) node.classList.add("forgotten");
    turn.nodes[0].append(element("p", "speed", "The model no longer sees this turn."));
  }
  if (!last && !ui.prompt.value.trim()) ui.prompt.value = unanswered;
  ui.prompt.focus();
  return last ? ask(last.text, last) : send();
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !ui.settings.open) running?.abort();
});

ui.clear.addEventListener("click", () => {
  running?.abort();
  turns.forEach(drop);
  tell((unanswered = ""));
  ui.prompt.focus();
});

ui.settings.addEventListener("close", () => {
  ui.prompt.focus();
  if (ui.key.value && (ui["key-problem"].textContent || !ui.model.value)) connect().then(tell, report);
});

ui.colour.addEventListener("change", () => {
  show(() => turns.forEach((turn) => turn.answers.forEach((one) => one.draw(ui.colour.checked))), ui.turns);
});

ui.stop.addEventListener("click", () => running?.abort());
ui.retry.addEventListener("click", () => retry(false));
ui.shorten.addEventListener("click", () => retry(true));

connect().catch(report);
