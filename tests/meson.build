cmocka = dependency('cmocka')

subdir('unit')
subdir('engine')
subdir('tools')
subdir('emulator')
subdir('faults')
subdir('fuzz')
