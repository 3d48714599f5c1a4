import { Chat } from "./chat.js";
import { watchServer } from "./dashboard.js";
import { watchSettings } from "./settings.js";

new Chat();
watchSettings();
watchServer();
