const LONGEST_MESSAGE = 20000;
const $ = id => document.getElementById(id);

// The chat and its drafts outlive a reload, but not the tab.
const kept = JSON.parse(sessionStorage.getItem("offrl page")) ?? {};
let assistant;

function keep() {
  sessionStorage.setItem("offrl page", JSON.stringify({...kept, said: $("said").value, reply: $("reply").value}));
}

function showMessage({role, content}) {
  const bubble = Object.assign(document.createElement("p"), {textContent: content, className: role, dir: "auto"});
  $("chat").append(bubble);
  $("chat").scrollTop = $("chat").scrollHeight;
}

function canSend(input) {
  if (input.value.length > LONGEST_MESSAGE) {
    assistant.tell(`That message is too long. The limit is ${LONGEST_MESSAGE.toLocaleString("en")} characters.`, true);
    return false;
  }
  return Boolean(input.value.trim());
}

function say(role, input) {
  kept.messages.push({role, content: input.value.toWellFormed()});
  input.value = "";
  keep();
  showMessage(kept.messages.at(-1));
  assistant.tell("");
  assistant.refresh();
}

function newChat() {
  Object.assign(kept, {conversation: `page-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`, messages: []});
  $("chat").replaceChildren();
  $("said").value = $("reply").value = "";
  keep();
  assistant?.refresh();
}

$("new").onclick = newChat;
$("login").onsubmit = event => {
  event.preventDefault();
  $("login").hidden = true;
  kept.pass = $("pass").value.trim();
  keep();
  assistant.refresh();
};
$("customer").onsubmit = event => {
  event.preventDefault();
  if (canSend($("said"))) say("user", $("said"));
};
$("agent").onsubmit = event => {
  event.preventDefault();
  if (!canSend($("reply"))) return;
  if (assistant.hasBlank()) return assistant.tell("Fill in the blank first.", true);
  assistant.sent();
  say("assistant", $("reply"));
  $("said").focus();
};
for (const id of ["said", "reply"]) {
  $(id).value = kept[id] ?? "";
  $(id).addEventListener("input", keep);
  $(id).addEventListener("keydown", event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $(id).form.requestSubmit();
  });
}

kept.messages ? kept.messages.forEach(showMessage) : newChat();
assistant = offrl.attach({
  box: $("reply"),
  list: $("suggestions"),
  compare: true,
  pass: () => kept.pass,
  chat: () => ({conversation: kept.conversation, messages: kept.messages}),
  onrefused: () => ($("login").hidden = false),
});
