// A ticket sidebar app, on the Zendesk Apps framework's SDK.
const PASS_HOURS = 12;
const client = ZAFClient.init();
let pass;
let passUntil = 0;

// Zendesk's proxy puts the secure setting into the header, so the server's token never reaches this page.
async function currentPass() {
  if (Date.now() > passUntil) {
    const {"currentUser.id": agent} = await client.get("currentUser.id");
    ({pass} = await client.request({
      url: new URL("../passes", location).href,
      type: "POST",
      contentType: "application/json",
      headers: {Authorization: "Bearer {{setting.token}}"},
      data: JSON.stringify({agent, hours: PASS_HOURS}),
      secure: true,
    }));
    passUntil = Date.now() + PASS_HOURS * 3600e3 / 2;
  }
  return pass;
}

function plainText({content, contentType}) {
  if (contentType !== "text/html") return content ?? "";
  const lines = (content ?? "").replace(/<br\s*\/?>|<\/(p|div|li)>/gi, "\n");
  return new DOMParser().parseFromString(lines, "text/html").body.textContent.replaceAll("\u00a0", " ").trim();
}

// A chat's editor takes plain text, and the rich one HTML.
async function insert(text) {
  const {"ticket.comment.useRichText": isRich} = await client.get("ticket.comment.useRichText");
  const holder = Object.assign(document.createElement("div"), {innerText: text});
  await client.invoke("ticket.editor.insert", isRich ? holder.innerHTML : text);
}

const follow = following({pass: currentPass, onpick: insert, onrefused: () => (passUntil = 0)});

async function update() {
  const found = await client.get(["ticket.id", "ticket.conversation", "ticket.requester", "currentUser.id"]);
  const entries = (found["ticket.conversation"] ?? []).slice(-MOST_MESSAGES)
    .map(each => ({...each, message: {content: plainText(each.message)}}));
  if (!entries.length) return;
  const agent = found["currentUser.id"];
  const ticket = {id: found["ticket.id"], requester: {id: found["ticket.requester"]?.id}, conversation: entries};
  follow({conversation: ticket.id, agent, ticket}, entries.map(({author, channel, message, timestamp}) => ({
    key: JSON.stringify([timestamp, message.content]),
    reply: String(author.id) === String(agent) && channel?.name !== "internal" && message.content,
  })));
}

function updateOrSay() {
  update().then(() => ($("fault").textContent = ""), () => ($("fault").textContent = "Zendesk did not give the ticket."));
}

client.on("app.registered", () => {
  client.invoke("resize", {width: "100%", height: "320px"});
  updateOrSay();
});
client.on("ticket.conversation.changed", updateOrSay);
