// markdown-it, set for what models write. Only its tokens are used, so no string ever becomes markup.
import markdownIt from "./markdown-it.js";

const MAX_LEVEL = 24; // of quotes and lists. Past its own limit, the library would leave text out
const MAX_MATHS = 2000; // characters that are searched for its end
const ENDS_OPERAND = /[A-Za-z0-9)\]]/;
const BEGINS_OPERAND = /^-?[A-Za-z0-9([]/;
const INLINE_MATHS = /^(\$\$[^]+?\$\$|\\\([^]+?\\\)|\\\[[^]+?\\\]|\$(?!\s)[^$`\n]+(?<!\s)\$(?!\d))/;
const BLOCK_MATHS = { $$: "$$", "\\[": "\\]" };

const lineOf = (state, line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);

function pushLines(state, type, start, end) {
  const token = state.push(type, "", 0);
  [token.content, token.map, state.line] = [state.getLines(start, end, state.blkIndent, false), [start, end], end];
  return true;
}

// Up to its end or, while that has not come, to a blank line.
function blockMaths(state, start, last, silent) {
  const first = lineOf(state, start);
  const closing = BLOCK_MATHS[first.slice(0, 2)];
  if (!closing || first.includes(closing, 2)) return false;
  let end = start + 1;
  while (end < last && !state.isEmpty(end) && !lineOf(state, end++).includes(closing));
  return silent || pushLines(state, "maths", start, end);
}

function tooDeep(state, start, last, silent) {
  return state.level > MAX_LEVEL && (silent || pushLines(state, "maths", start, start + 1));
}

// What would be read as marks, though it is maths or code: 2**3, (a+b)*(c+d), __init__, $a_1 * b_2$.
function asWritten(state, silent) {
  if (!"*_$\\".includes(state.src[state.pos])) return false;
  const rest = state.src.slice(state.pos, Math.min(state.pos + MAX_MATHS, state.posMax));
  const stars = /^\*+/.exec(rest)?.[0];
  const isOperator =
    stars && ENDS_OPERAND.test(state.src[state.pos - 1] ?? "") && BEGINS_OPERAND.test(rest.slice(stars.length));
  const kept = isOperator ? stars : (/^__+/.exec(rest) ?? INLINE_MATHS.exec(rest))?.[0];
  if (!kept) return false;
  if (!silent) state.push("text", "", 0).content = kept;
  state.pos += kept.length;
  return true;
}

const parser = markdownIt({ html: false }).disable(["reference", "autolink", "lheading"]);
parser.block.ruler.before("table", "too_deep", tooDeep);
parser.block.ruler.after("fence", "maths", blockMaths, { alt: ["paragraph"] });
parser.inline.ruler.before("escape", "as_written", asWritten);
// An address is only ever shown.
parser.validateLink = () => true;
parser.normalizeLink = (address) => address;

export const tokensOf = (text) => parser.parse(text, {});
