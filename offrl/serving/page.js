const BLANK = "____";
const LONGEST_MESSAGE = 20000;
const CONTEXT_BYTES = 150000; // with the suggestions and the reply, within the server's limit
const RETRY_MS = 2000;
const $ = id => document.getElementById(id);

// The chat and the feedback that the server has yet to acknowledge. Both outlive a reload, and neither the tab.
const kept = JSON.parse(sessionStorage.getItem("offrl")) ?? {outbox: []};
let models = [];
let turn; // what the agent has been shown, and has done, since their last reply
let asking = new AbortController();
let pause;
let flushing = false;

function keep() {
  sessionStorage.setItem("offrl", JSON.stringify(kept));
}

function randomId() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

// Chat text only ever goes into textContent.
function add(parent, tag, text = "", kind = "") {
  const element = Object.assign(document.createElement(tag), {textContent: text, className: kind});
  return parent.appendChild(element);
}

function tell(text, fault = false) {
  Object.assign($("status"), {textContent: text, className: fault ? "fault" : ""});
}

function context() {
  const encoder = new TextEncoder();
  let start = kept.messages.length;
  let bytes = 0;
  while (start && (bytes += encoder.encode(JSON.stringify(kept.messages[start - 1])).length) < CONTEXT_BYTES) start--;
  return {conversation: kept.conversation, messages: kept.messages.slice(start)};
}

async function post(route, body, signal) {
  const headers = {"Content-Type": "application/json", Authorization: "Bearer " + $("token").value};
  headers["X-Session-Id"] = body.conversation; // among replicas, it leads to the one that knows this chat
  const answer = await fetch(route, {method: "POST", headers, body: JSON.stringify(body), signal});
  $("login").hidden = answer.status !== 401;
  if (!answer.ok) throw Object.assign(new Error((await answer.json()).detail), {status: answer.status});
  return answer.json();
}

function selectBlank() {
  const start = turn.picked?.blanks ? $("reply").value.indexOf(BLANK) : -1;
  if (start >= 0) $("reply").setSelectionRange(start, start + BLANK.length);
  return start >= 0;
}

function pick(model, {text, blanks}) {
  cancel();
  turn.picked = {model, text, blanks};
  $("reply").value = text;
  $("reply").focus();
  selectBlank();
}

function show(answers) {
  const focused = [...$("models").querySelectorAll("button")].indexOf(document.activeElement);
  $("models").replaceChildren();
  answers.forEach(({suggestions, withheld}, index) => {
    const model = models[index];
    const column = add($("models"), "section");
    const texts = suggestions.map(each => each.text);
    turn.first[model] ??= texts;
    add(column, "h2", model ?? "Suggestions");
    if (!texts.length) add(column, "small", withheld ? "Withheld for the pilot" : "Nothing to suggest");
    for (const suggestion of suggestions) {
      const button = add(column, "button");
      const chance = suggestion.confidence !== null && `${Math.round(100 * suggestion.confidence)}% likely to be used`;
      add(button, "span", suggestion.text).dir = "auto";
      add(button, "small", [suggestion.cut_off && "cut off", chance].filter(Boolean).join(", "));
      button.onclick = () => pick(model, suggestion);
    }
  });
  const buttons = $("models").querySelectorAll("button");
  if (focused >= 0) (buttons[Math.min(focused, buttons.length - 1)] ?? $("reply")).focus();
}

function showOffer(text) {
  $("offer").firstChild.textContent = text;
  $("offer").hidden = !text;
}

function takeOffer() {
  $("reply").value += $("offer").firstChild.textContent;
  $("reply").focus();
  $("reply").oninput();
}

// A completion is a convenience, so a failure to get one says nothing.
function complete(typed, signal) {
  post("complete", {...context(), model: models[0], typed}, signal)
    .then(({text}) => signal.aborted || showOffer(text), () => {});
}

function cancel() {
  showOffer("");
  clearTimeout(pause);
  asking.abort();
  asking = new AbortController();
}

async function suggest() {
  cancel();
  const signal = asking.signal;
  const typed = turn.picked ? "" : $("reply").value;
  if (typed.length > 1000) return;
  if (typed) complete(typed, signal);
  try {
    const answers = await Promise.all(models.map(model => post("suggest", {...context(), model, typed}, signal)));
    if (signal.aborted) return;
    if (turn.failed) tell("");
    turn.failed = false;
    show(answers);
  } catch (error) {
    if (signal.aborted) return;
    turn.failed = true;
    tell(error.status ? error.message : "The server cannot be reached, so there are no suggestions.", true);
  }
}

// A click on a suggestion that no longer continues the draft would wipe the draft.
function dropStale() {
  const typed = $("reply").value.toLowerCase();
  for (const button of $("models").querySelectorAll("button")) {
    if (!button.firstChild.textContent.toLowerCase().startsWith(typed)) button.remove();
  }
}

function keepsMostOf(suggestion, text) {
  const segmenter = new Intl.Segmenter(undefined, {granularity: "word"});
  const words = each => [...segmenter.segment(each.replaceAll(BLANK, " ").toLowerCase())]
    .filter(part => part.isWordLike).map(part => part.segment);
  const offered = words(suggestion);
  const present = new Set(words(text));
  if (!offered.length) return text.includes(suggestion);
  return 2 * offered.filter(word => present.has(word)).length >= offered.length;
}

// The turn's first list, with the suggestion that was taken if that came from another.
function outcome(model, sent) {
  const shown = [...turn.first[model] ?? []];
  const picked = turn.picked?.model === model && keepsMostOf(turn.picked.text, sent) ? turn.picked.text : null;
  if (picked === null) return {model, shown};
  if (!shown.includes(picked)) shown.push(picked);
  return {model, shown, used: shown.indexOf(picked)};
}

async function flush() {
  if (flushing) return;
  flushing = true;
  while (kept.outbox.length) {
    try {
      const {stored} = await post("feedback", kept.outbox[0], AbortSignal.timeout(15000));
      if (kept.outbox[0].conversation === kept.conversation) tell(stored ? "Feedback stored." : "Nothing is stored.");
    } catch (error) {
      if (![400, 413, 422].includes(error.status)) {
        $("unsent").textContent = "Some replies are not in the log yet. Keep this tab open, and it will try again.";
        await new Promise(resolve => setTimeout(resolve, RETRY_MS));
        continue;
      }
      tell(`This reply could not be logged: ${error.message}`, true);
    }
    kept.outbox.shift();
    keep();
  }
  $("unsent").textContent = "";
  flushing = false;
}

function showMessage({role, content}) {
  const bubble = add($("chat"), "p", content, role);
  bubble.dir = "auto";
  bubble.scrollIntoView({block: "nearest"});
}

function canSend(input) {
  if (input.value.length > LONGEST_MESSAGE) {
    tell(`That message is too long. The limit is ${LONGEST_MESSAGE.toLocaleString("en")} characters.`, true);
    return false;
  }
  return Boolean(input.value.trim());
}

function say(role, input) {
  kept.messages.push({role, content: input.value.toWellFormed()});
  keep();
  showMessage(kept.messages.at(-1));
  input.value = "";
  tell("");
  $("models").replaceChildren();
}

function nextTurn() {
  turn = {first: {}, picked: null, began: performance.now(), keystrokes: 0};
  suggest();
}

function newChat() {
  Object.assign(kept, {conversation: "page-" + randomId(), messages: []});
  keep();
  for (const id of ["chat", "models"]) $(id).replaceChildren();
  for (const id of ["said", "reply"]) $(id).value = "";
  tell("");
  nextTurn();
}

$("new").onclick = newChat;
$("login").onsubmit = event => {
  event.preventDefault();
  tell("");
  suggest();
};
$("customer").onsubmit = event => {
  event.preventDefault();
  if (!canSend($("said"))) return;
  say("user", $("said"));
  if (!$("reply").value) return nextTurn();
  turn.first = {}; // the draft goes on, with any suggestion that it came from
  suggest();
};
$("reply").oninput = () => {
  turn.keystrokes++;
  if (turn.picked && !keepsMostOf(turn.picked.text, $("reply").value)) turn.picked = null;
  cancel();
  dropStale();
  if (!turn.picked) pause = setTimeout(suggest, 150);
};
$("offer").onclick = takeOffer;
$("reply").onkeydown = ({key}) => {
  const {selectionStart, value} = $("reply");
  if (key === "ArrowRight" && selectionStart === value.length && !$("offer").hidden) takeOffer();
};
$("agent").onsubmit = event => {
  event.preventDefault();
  if (!canSend($("reply"))) return;
  if (selectBlank()) return tell("Fill in the blank first.", true);
  const sent = $("reply").value.toWellFormed();
  const effort = {seconds: (performance.now() - turn.began) / 1000, keystrokes: turn.keystrokes};
  kept.outbox.push(...models.map(model => ({id: randomId(), ...context(), ...outcome(model, sent), sent, ...effort})));
  say("assistant", $("reply"));
  $("said").focus();
  nextTurn();
  flush();
};

fetch("health").then(answer => answer.json()).then(health => {
  models = health.split ? [undefined] : health.models; // in a split, the server picks, and the agent is not told
  if (kept.messages) {
    kept.messages.forEach(showMessage);
    nextTurn();
  } else {
    newChat();
  }
  flush();
}, () => tell("The server cannot be reached. Reload this page when it is back.", true));
