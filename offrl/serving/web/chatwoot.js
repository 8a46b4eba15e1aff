// A Chatwoot dashboard app. It can read the conversation but not write to it, so a reply goes by the clipboard.
const POLL_MS = 1000;
const OUTGOING = 1;
const pass = new URLSearchParams(location.hash.slice(1)).get("pass");
const follow = following({pass, box: $("reply"), onpick: copy});
let assistant;

// A frame may not use navigator.clipboard unless its host allows it, which Chatwoot does not.
function copy() {
  if (assistant.hasBlank()) return assistant.tell("Fill in the blank, and then copy.", true);
  $("reply").select();
  document.execCommand("copy");
  $("reply").setSelectionRange($("reply").value.length, $("reply").value.length);
  assistant.tell("Copied. Paste it into the reply box.");
}

// The server lets only its named origins frame this page, so the parent can be trusted.
addEventListener("message", ({source, data}) => {
  if (source !== parent || typeof data !== "string" || !data.startsWith("{")) return;
  const {event, data: context} = JSON.parse(data);
  if (event !== "appContext") return;
  const {conversation, currentAgent} = context;
  // Until Chatwoot has stored a reply, it has a text in place of its numeric id.
  const messages = conversation.messages.filter(({id}) => typeof id === "number").slice(-MOST_MESSAGES);
  const chat = {conversation: conversation.id, agent: currentAgent.id, ticket: {...conversation, messages}};
  assistant = follow(chat, messages.map(each => ({
    key: each.id,
    reply: each.message_type === OUTGOING && !each.private && each.sender?.id === currentAgent.id && each.content,
  })));
});

$("draft").hidden = false;
$("copy").onclick = copy;
setInterval(() => parent.postMessage("chatwoot-dashboard-app:fetch-info", "*"), POLL_MS);
