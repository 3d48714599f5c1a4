import { Chat } from "./chat.js";
import { watchServer } from "./dashboard.js";

new Chat();
watchServer();
