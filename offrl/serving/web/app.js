// What the help desks' apps share. Neither desk says when a reply is sent, so it is found in the ticket afterwards.
const $ = id => document.getElementById(id);
const MOST_MESSAGES = 60;

// Returns a function to call with each state of the ticket: what to ask about, and its messages as {key, reply}.
// `reply` is the text of a public message by this agent.
function following(options) {
  let assistant;
  let last;
  return (chat, messages) => {
    const isSameChat = last?.chat.conversation === chat.conversation;
    // Only what follows a known message is news, since scrolling back loads old ones.
    const news = isSameChat ? messages.slice(messages.findLastIndex(({key}) => last.keys.has(key)) + 1) : messages;
    if (isSameChat && !news.length) return assistant;
    const replies = isSameChat ? news.filter(({reply}) => reply) : [];
    if (replies.length) assistant.sent(replies[0].reply);
    if (replies.length || !isSameChat) $("reply").value = "";
    last = {chat, keys: new Set(messages.map(({key}) => key))};
    if (assistant) assistant.refresh();
    else assistant = offrl.attach({...options, list: $("suggestions"), chat: () => last.chat});
    return assistant;
  };
}
