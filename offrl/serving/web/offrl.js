// Attaches suggestions, completion and feedback to a reply box. docs/guides/help-desk.md explains how to use it.
(() => {
  const OWN_SERVER = new URL(".", document.currentScript.src).href;
  const BLANK = "____";
  const LONGEST_TYPED = 1000;
  const CONTEXT_BYTES = 150000; // with an answer's id, within the server's limit
  const PAUSE_MS = 150;
  const RETRY_MS = 2000;
  const PATIENCE_MS = 10000;

  const styles = new CSSStyleSheet();
  styles.replaceSync(`
    :where(.offrl-lists) { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(16rem, 100%), 1fr)); gap: .8rem }
    :where(.offrl button) { display: flex; gap: .7rem; justify-content: space-between; align-items: baseline; width: 100%;
      box-sizing: border-box; margin-bottom: .3rem; padding: .45rem .7rem; font: inherit; color: #1d2530; text-align: start;
      background: #f5f7fa; border: 1px solid #c4ccd6; border-radius: 6px; cursor: pointer }
    :where(.offrl span) { flex: 1; min-width: 0; white-space: pre-wrap; overflow-wrap: anywhere }
    :where(.offrl small, .offrl h2, .offrl p) { margin: 0 0 .3rem; font-size: .8rem; font-weight: 500; color: #5a6675 }
    :where(.offrl small) { flex: none; max-width: 40%; margin: 0 }
    :where(.offrl-offer span) { white-space: pre; overflow: hidden; text-overflow: ellipsis }
    :where(.offrl-offer small) { white-space: nowrap; overflow: hidden }
    :where(.offrl-fault) { position: sticky; bottom: 0; background: white }
    .offrl .offrl-fault { color: #b3261e }`);

  // What must outlive a reload, but not the tab. A browser may refuse storage to a frame.
  let store = {};
  try {
    store = sessionStorage;
  } catch {}

  // Chat text only ever goes into textContent.
  function add(parent, tag, text = "", className = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
  }

  function randomId() {
    return crypto.getRandomValues(new Uint32Array(2)).join("-");
  }

  function latest(messages) {
    const encoder = new TextEncoder();
    let start = messages.length;
    let bytes = 0;
    while (start && (bytes += encoder.encode(JSON.stringify(messages[start - 1])).length) < CONTEXT_BYTES) start--;
    return messages.slice(start);
  }

  // A text area, an input or an editable element, behind one interface.
  class Box {
    constructor(element) {
      this.element = element;
      this.isField = "selectionStart" in element;
    }

    get text() {
      if (this.isField) return this.element.value;
      return this.element.innerText.replaceAll("\u00a0", " ").replace(/\n$/, "");
    }

    get selected() {
      const {selectionStart, selectionEnd, ownerDocument} = this.element;
      return this.isField ? this.text.slice(selectionStart, selectionEnd) : ownerDocument.getSelection().toString();
    }

    get isAtEnd() {
      if (this.isField) return this.element.selectionStart === this.text.length;
      const selection = this.element.ownerDocument.getSelection();
      if (!selection.isCollapsed || !selection.rangeCount) return false;
      const rest = selection.getRangeAt(0).cloneRange();
      rest.setEnd(this.element, this.element.childNodes.length);
      return !rest.toString();
    }

    // It writes as the keyboard does, so that undo works and the page's own code sees the change.
    write(text, atEnd) {
      const {element} = this;
      element.focus();
      if (this.isField) {
        element.setSelectionRange(atEnd ? this.text.length : 0, this.text.length);
      } else {
        const selection = element.ownerDocument.getSelection();
        selection.selectAllChildren(element);
        if (atEnd) selection.collapseToEnd();
      }
      element.ownerDocument.execCommand("insertText", false, text);
    }

    selectBlank() {
      const {element} = this;
      if (this.isField) {
        const start = this.text.indexOf(BLANK);
        return element.setSelectionRange(start, start + BLANK.length);
      }
      const nodes = element.ownerDocument.createTreeWalker(element, NodeFilter.SHOW_TEXT);
      for (let node; (node = nodes.nextNode());) {
        const start = node.data.indexOf(BLANK);
        if (start >= 0) return element.ownerDocument.getSelection().setBaseAndExtent(node, start, node, start + BLANK.length);
      }
    }
  }

  // The server, and the feedback that it has yet to acknowledge.
  class Server {
    constructor(address, pass) {
      this.address = address.replace(/\/?$/, "/");
      this.pass = pass;
      this.outbox = `offrl outbox ${this.address} `;
    }

    async ask(route, body, signal) {
      const signals = [AbortSignal.timeout(PATIENCE_MS), ...signal ? [signal] : []];
      const pass = await (typeof this.pass === "function" ? this.pass() : this.pass);
      const headers = {"Content-Type": "application/json", ...pass && {Authorization: `Bearer ${pass}`}};
      // Among replicas, it leads to the one that has read this chat.
      if (body?.conversation) headers["X-Session-Id"] = encodeURIComponent(body.conversation);
      const options = body ? {method: "POST", headers, body: JSON.stringify(body)} : {};
      const answer = await fetch(this.address + route, {...options, signal: AbortSignal.any(signals)});
      if (answer.ok) return answer.json();
      const {detail} = await answer.json().catch(() => ({}));
      throw Object.assign(new Error(detail ?? `The server answered ${answer.status}.`), {status: answer.status});
    }

    queue(feedback) {
      store[`${this.outbox}${Date.now()} ${randomId()}`] = JSON.stringify(feedback);
    }

    // The server stores a retry once, so two frames may send the same entry.
    async flush(report) {
      if (this.flushing) return;
      this.flushing = true;
      for (let key; (key = Object.keys(store).sort().find(each => each.startsWith(this.outbox)));) {
        try {
          report({stored: (await this.ask("feedback", JSON.parse(store[key]))).stored});
        } catch (error) {
          const isHopeless = [400, 413, 422].includes(error.status);
          report(isHopeless ? {refused: error.message} : {waiting: true});
          if (!isHopeless) {
            await new Promise(resolve => setTimeout(resolve, RETRY_MS));
            continue;
          }
        }
        delete store[key];
      }
      this.flushing = false;
    }
  }

  class Assistant {
    #options;
    #server;
    #box;
    #parts;
    #models;
    #turn; // what the agent has been shown, and has done, since their last reply
    #asking = new AbortController();
    #listening = new AbortController();
    #timer;
    #failure;
    #offered = ""; // the draft with its completion
    #length = 0; // of the draft, as far as its keystrokes have been counted
    #isWriting = false;

    constructor(options) {
      this.#options = options;
      this.#server = new Server(options.server ?? OWN_SERVER, options.pass);
      this.#box = options.box && new Box(options.box);
      this.#build();
      const {signal} = this.#listening;
      options.box?.addEventListener("input", event => this.#edited(event), {signal});
      options.box?.addEventListener("beforeinput", () => this.#editing(), {signal});
      options.box?.addEventListener("keydown", event => this.#pressed(event), {signal});
      this.refresh();
      this.#flush();
    }

    // Call it when the chat has changed, or another is open.
    refresh() {
      const {conversation} = this.#options.chat();
      if (!this.#turn || this.#turn.conversation !== conversation) this.#begin(conversation);
      if (!this.#turn.keystrokes) this.#turn.began = Date.now(); // the wait for the customer is not the agent's time
      this.#turn.isStale = true; // the draft goes on, with any suggestion that it came from
      return this.#suggest();
    }

    // Whether the draft has a suggestion's blank, which is then selected. It should not be sent.
    hasBlank() {
      const found = Boolean(this.#turn.picked?.blanks && this.#box?.text.includes(BLANK));
      if (found) this.#box.selectBlank();
      return found;
    }

    // Call it as the reply leaves: before the box is cleared, and before the chat holds the reply.
    sent(text = this.#box.text) {
      const {first, picked, began, keystrokes} = this.#turn;
      const outcome = {sent: text.toWellFormed(), seconds: Math.max(0, Date.now() - began) / 1000};
      if (text === this.#box?.text) outcome.keystrokes = keystrokes + Math.max(0, text.length - this.#length);
      const answers = Object.entries(first).map(([model, id]) => picked?.model === model ? picked : {id, used: null});
      for (const {id, used} of answers) this.#server.queue({id, used, ...outcome});
      if (!answers.length) this.#server.queue({id: randomId(), ...this.#chat(), ...outcome});
      this.#cancel();
      delete store[this.#turnKey];
      this.#begin(this.#turn.conversation);
      this.#length = 0;
      this.#flush();
    }

    detach() {
      this.#cancel();
      this.#listening.abort();
      this.#parts.panel.remove();
    }

    tell(text, isFault = false) {
      Object.assign(this.#parts.status, {textContent: text, className: isFault ? "offrl-fault" : ""});
    }

    #build() {
      const {box, list} = this.#options;
      const panel = Object.assign(document.createElement("div"), {className: "offrl"});
      list ? list.append(panel) : box.after(panel);
      const root = panel.getRootNode();
      if (!root.adoptedStyleSheets.includes(styles)) root.adoptedStyleSheets.push(styles);
      const offer = Object.assign(add(panel, "button", "", "offrl-offer"), {type: "button", onclick: () => this.#take()});
      add(offer, "span").dir = "auto";
      add(offer, "small", "Press → to add it");
      if (!box) offer.style.display = "none";
      const lists = add(panel, "div", "", "offrl-lists");
      const status = Object.assign(add(panel, "p"), {role: "status"});
      const unsent = Object.assign(add(panel, "p", "", "offrl-fault"), {role: "alert"});
      this.#parts = {panel, offer, lists, status, unsent};
    }

    get #turnKey() {
      return `offrl turn ${this.#server.address} ${this.#turn.conversation}`;
    }

    #begin(conversation) {
      this.#turn = {conversation, first: {}, picked: null, began: Date.now(), keystrokes: 0};
      if (store[this.#turnKey]) this.#turn = JSON.parse(store[this.#turnKey]);
      this.#length = this.#box?.text.length ?? 0;
      this.#parts.lists.replaceChildren();
      this.tell("");
    }

    #keep() {
      store[this.#turnKey] = JSON.stringify(this.#turn);
    }

    #chat() {
      const chat = this.#options.chat();
      return chat.messages ? {...chat, messages: latest(chat.messages)} : chat;
    }

    #flush() {
      this.#server.flush(({stored, refused, waiting}) => {
        this.#parts.unsent.textContent =
          waiting ? "Some replies are not in the log yet. Keep this tab open, and it will try again." : "";
        if (refused) this.tell(`A reply could not be logged: ${refused}`, true);
        else if (!waiting && !this.#failure) this.tell(stored ? "Feedback stored." : "Nothing is stored.");
      });
    }

    #cancel() {
      this.#offer("");
      clearTimeout(this.#timer);
      this.#asking.abort();
      this.#asking = new AbortController();
    }

    // Its room is always kept, or the list would move under the pointer.
    #offer(text) {
      this.#offered = text && this.#box.text + text;
      this.#parts.offer.firstChild.textContent = text || " ";
      this.#parts.offer.style.visibility = text ? "" : "hidden";
    }

    // An empty name leaves the choice to the server. In a split, the agent is not told which model it picks.
    async #modelNames(signal) {
      if (!this.#options.compare) return [""];
      const {split, models} = await this.#server.ask("health", null, signal);
      return split ? [""] : models;
    }

    #suggest() {
      this.#cancel();
      return this.#ask();
    }

    async #ask() {
      const {signal} = this.#asking;
      const turn = this.#turn;
      const draft = (this.#box?.text ?? "").toWellFormed();
      const typed = turn.picked?.text === draft || !draft.trim() ? "" : draft;
      if (typed.length > LONGEST_TYPED || typed.includes(BLANK)) return;
      try {
        const models = this.#models ??= await this.#modelNames(signal);
        const ask = (route, model, more) =>
          this.#server.ask(route, {...this.#chat(), model: model || undefined, typed, ...more}, signal);
        // A completion is a convenience, so a failure to get one says nothing.
        if (typed) ask("complete", models[0]).then(({text}) => signal.aborted || this.#offer(text), () => {});
        const follows = model => typed ? turn.first[model] : undefined;
        const answers = await Promise.all(models.map(model => ask("suggest", model, {follows: follows(model)})));
        if (!signal.aborted) this.#show(models, answers, Boolean(typed));
      } catch (error) {
        if (!signal.aborted) this.#failed(error);
      }
    }

    #failed(error) {
      // A 422 may mean only that the server has come back with other models.
      const isHopeless = [400, 401, 403, 413].includes(error.status) || (error.status === 422 && this.#failure === 422);
      this.#failure = error.status ?? "unreachable";
      this.#models = undefined;
      this.tell(error.status ? error.message : "The server is not answering, so there are no suggestions.", true);
      if (error.status === 401) this.#options.onrefused?.();
      if (!isHopeless) this.#timer = setTimeout(() => this.#suggest(), RETRY_MS);
    }

    #show(models, answers, isTyped) {
      const {lists} = this.#parts;
      const turn = this.#turn;
      if (this.#failure) this.tell("");
      this.#failure = undefined;
      // While the agent types, the list that they passed over stays the turn's own, with the chat that it was for.
      if ((turn.isStale && !isTyped) || !models.every(model => model in turn.first)) {
        const picked = turn.picked ? {[turn.picked.model]: turn.picked.id} : {};
        turn.first = {...picked, ...Object.fromEntries(models.map((model, index) => [model, answers[index].id]))};
        turn.isStale = false;
      }
      const focused = [...lists.querySelectorAll("button")].indexOf(lists.getRootNode().activeElement);
      lists.replaceChildren();
      answers.forEach(({id, suggestions, withheld}, index) => {
        const column = add(lists, "section");
        add(column, "h2", models[index] || "Suggestions");
        if (!suggestions.length) add(column, "small", withheld ? "Withheld for the pilot" : "Nothing to suggest");
        suggestions.forEach(({text, confidence, blanks, cut_off}, used) => {
          const button = Object.assign(add(column, "button"), {type: "button"});
          const chance = confidence !== null && `${Math.round(100 * confidence)}% likely to be used`;
          add(button, "span", text).dir = "auto";
          add(button, "small", [cut_off && "cut off", chance].filter(Boolean).join(", "));
          button.onclick = ({detail}) => detail > 1 ? this.#box?.element.focus() : this.#pick({model: models[index], id, used, text, blanks});
        });
      });
      const buttons = lists.querySelectorAll("button");
      if (focused >= 0) (buttons[Math.min(focused, buttons.length - 1)] ?? this.#box?.element)?.focus();
    }

    #write(text, atEnd) {
      this.#isWriting = true;
      this.#box?.write(text, atEnd);
      this.#isWriting = false;
      this.#length = this.#box?.text.length ?? 0;
      this.#turn.keystrokes++;
      this.#keep();
    }

    // The pick is kept whatever is typed next. The server counts it only if most of it is sent.
    #pick(picked) {
      this.#cancel();
      this.#turn.picked = picked;
      this.#write(picked.text, false);
      this.#options.onpick?.(picked.text);
      this.hasBlank();
    }

    #take() {
      this.#write(this.#parts.offer.firstChild.textContent, true);
      this.#changed();
    }

    #pressed(event) {
      const isPlain = event.key === "ArrowRight" && !(event.shiftKey || event.isComposing);
      if (isPlain && this.#box.isAtEnd && !this.#parts.offer.style.visibility) {
        event.preventDefault();
        this.#take();
      }
    }

    #editing() {
      if (!this.#isWriting) this.#length -= this.#box.selected.length;
    }

    // Text that is pasted, or that the page puts in, counts as typed. It would otherwise pass for keystrokes saved.
    #edited({inputType}) {
      if (this.#isWriting) return;
      const {length} = this.#box.text;
      this.#turn.keystrokes += inputType?.startsWith("history") ? 1 : Math.max(1, length - this.#length);
      this.#length = length;
      this.#keep();
      this.#changed();
    }

    // A click on a suggestion that no longer continues the draft would wipe the draft.
    #changed() {
      const offered = this.#offered;
      this.#cancel();
      // An offer stays while the agent types along it, so that it need not be read again.
      if (this.#box.text && offered.startsWith(this.#box.text)) this.#offer(offered.slice(this.#box.text.length));
      const typed = this.#box.text.toLowerCase();
      for (const button of this.#parts.lists.querySelectorAll("button")) {
        if (!button.firstChild.textContent.toLowerCase().startsWith(typed)) button.remove();
      }
      this.#timer = setTimeout(() => this.#ask(), PAUSE_MS);
    }
  }

  window.offrl = {attach: options => new Assistant(options)};
})();
